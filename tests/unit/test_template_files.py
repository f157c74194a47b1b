"""Each template has its thumbnail, and lists its model files as the official templates do."""

import json

import pytest
from PIL import Image

import environment
import thumbnails
from support.templates import FOLDER, NAMES, is_model_file, listed_files, template

# No official template has these files. Each is in the repository of the one who made or packed it.
UNOFFICIAL_REPOSITORIES = {
    "PixArt-Sigma-XL-2-1024-MS.safetensors": "PixArt-alpha/PixArt-Sigma-XL-2-1024-MS",
    "diffusers_xl_canny_full.safetensors": "lllyasviel/sd_control_collection",
    "flux1-dev-Q8_0.gguf": "city96/FLUX.1-dev-gguf",
    "hunyuan_video_v2_replace_image_to_video_720p_bf16.safetensors": (
        "Comfy-Org/HunyuanVideo_repackaged"
    ),
    "llava_llama3_vision.safetensors": "Comfy-Org/HunyuanVideo_repackaged",
    "sd_xl_offset_example-lora_1.0.safetensors": "stabilityai/stable-diffusion-xl-base-1.0",
    "sdxl_vae.safetensors": "stabilityai/sdxl-vae",
}


def official_files():
    """Return the entries of `properties.models` in all official templates, without their hashes."""
    files = []

    def collect(value):
        if "url" in value and "directory" in value:
            files.append({key: value[key] for key in ("name", "url", "directory")})
        return value

    for path in environment.unpack(environment.TEMPLATES).glob("*.json"):
        json.loads(path.read_bytes(), object_hook=collect)
    return files


def test_each_template_has_a_thumbnail_and_each_thumbnail_a_template():
    assert sorted(path.stem for path in FOLDER.glob("*.jpg")) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_a_thumbnail_is_a_small_square_that_the_script_drew_from_todays_template(name):
    subject, path = thumbnails.subject_of(FOLDER / f"{name}.json"), FOLDER / f"{name}.jpg"
    with Image.open(path) as image:
        assert image.info["comment"].decode() == repr(subject), "Run scripts/thumbnails.py."
        assert (image.format, image.size) == ("JPEG", thumbnails.draw(subject).size)
        assert image.width == image.height
    assert path.stat().st_size < 50_000


@pytest.mark.parametrize("name", NAMES)
def test_each_node_lists_the_files_that_it_names_and_the_note_links_to_them(name):
    nodes = template(name)["nodes"]
    (note,) = [node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote"]
    for node in nodes:
        files = node["properties"].get("models", [])
        assert [file["name"] for file in files] == [*filter(is_model_file, node["widgets_values"])]
        for file in files:
            assert "**{directory}/** [{name}]({url})".format(**file) in note


def test_every_address_is_an_official_templates_if_one_has_that_file():
    official = official_files()
    ours = [file for name in NAMES for file in listed_files(name).values()]
    others = [file for file in ours if file not in official]
    assert {file["name"] for file in others} == UNOFFICIAL_REPOSITORIES.keys()
    assert not {file["name"] for file in official} & UNOFFICIAL_REPOSITORIES.keys()
    for file in others:
        repository = UNOFFICIAL_REPOSITORIES[file["name"]]
        assert file["url"].startswith(f"https://huggingface.co/{repository}/resolve/main/")
