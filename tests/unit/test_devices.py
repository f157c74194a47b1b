"""From the devices and shares that a person types to one device for each worker."""

import pytest
import torch

from parallel_core import Plan
from parallel_core.hardware.selection import (
    choose_devices,
    devices_on_offer,
    parse_devices,
    parse_shares,
)

GPU, CARDS = torch.device("cuda:0"), ["RTX 3060", "RTX 4070"]


@pytest.mark.parametrize(
    "text",
    [
        *("0,1", "cuda:0, cuda:1", "CUDA:0 cuda:1", "0;1", "cuda:0; cuda:1;", "0, 1,", " 0\n1\r\n"),
        *("cuda: 0, cuda :1", "[0, 1]", "'cuda:0', \"cuda:1\"", "\uff10\uff0c\uff11", "0,\xa001"),
    ],
)
def test_device_lists_as_people_type_them(text):
    assert parse_devices(text) == ("cuda:0", "cuda:1")


@pytest.mark.parametrize("text", ["auto", " AUTO ", "auto,", ""])
def test_auto(text):
    assert parse_devices(text) == ()


@pytest.mark.parametrize("text", ["cuda", "-1", "0.1", "0-3", "auto, 0", "cpu, 0", "host:1", "mps"])
def test_lists_that_are_refused(text):
    with pytest.raises(ValueError, match=r"Unknown device|mixes CPUs and GPUs"):
        parse_devices(text)


def test_choice_of_devices():
    two, four = Plan(patch=2), Plan(patch=2, cfg=2)
    assert choose_devices((), two, GPU, CARDS) == ("cuda:0", "cuda:1")
    assert choose_devices((), four, torch.device("cpu"), CARDS) == ("cpu",) * 4
    assert choose_devices(("cuda:1", "cuda:1"), two, GPU, CARDS) == ("cuda:1", "cuda:1")
    assert choose_devices((), Plan(), torch.device("cuda:1"), CARDS) == ("cuda:1",)
    assert choose_devices((), two, torch.device("cuda:2"), CARDS * 2) == ("cuda:2", "cuda:0")
    with pytest.raises(ValueError, match=r"4 workers.*cuda:1 \(RTX 4070\).*--cuda-device.*lower"):
        choose_devices((), four, GPU, CARDS)
    with pytest.raises(ValueError, match="ComfyUI is on mps"):
        choose_devices((), two, torch.device("mps"), [])


@pytest.mark.parametrize(
    "text", ["2, 1", "2:1", "2/1", " 2 ; 1,", "[2.0, 1]", "2% 1%", "\uff12\uff0c\uff11", "2\n1"]
)
def test_shares_as_people_type_them(text):
    assert parse_shares(text, ("cuda:0", "cuda:1")) == (2, 1)
    assert parse_shares(" Auto ", ()) == parse_shares("", ()) == ()


@pytest.mark.parametrize(
    "text", ["1, 0", "1, -1", "1, \u22121", "nan, 1", "inf, 1", "1", "1,5 1", "a b"]
)
def test_bad_shares(text):
    with pytest.raises(ValueError, match=r"[Ss]hare"):
        parse_shares(text, ("cuda:0", "cuda:1"))


def test_the_devices_that_auto_chooses_from():
    gpu, names = torch.device("cuda:1"), ["a", "b", "c"]
    assert devices_on_offer((), 0, gpu, names) == ("cuda:1", "cuda:0", "cuda:2")
    assert devices_on_offer((), 0, torch.device("cuda:0"), ["a"]) == ("cuda:0",)
    with pytest.raises(ValueError, match="2 shares, and Auto has 3 devices"):
        devices_on_offer((), 2, gpu, names)
