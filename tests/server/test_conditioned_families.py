"""Krea 2, Chroma, Anima and Wan's variants at CFG 1, with stock loaders and conditioning nodes."""

import math
from dataclasses import dataclass

import pytest

from parallel_core.plan import split
from support.conditioning import IMAGE, frames
from support.decoding import vae_file
from support.tolerance import TOLERANCE, relative_error
from support.weights import fraction_held
from support.workflows import CFG, STOCK, auto, cache, offload, sequence, tp, workflow_of

full = pytest.mark.full
NO_CFG = (("cfg", 1.0),)
# A latent frame has 35 tokens. Five frames make 175, which neither 2 nor 3 divides.
VIDEO = {"width": 112, "height": 80, "length": 17, "batch_size": 1}


def pictures(graph, count=1):
    earlier = sum(node["class_type"] == "SeededFrames" for node in graph.nodes.values())
    return graph.add("SeededFrames", frames=count, seed=earlier)


def conditioned(graph, node, inputs, **arguments):
    """Pass the prompts through a stock node, and take its latent."""
    prompts = {name: inputs[name] for name in ("positive", "negative")}
    link, _ = graph.add(node, **prompts, **arguments)
    return inputs | {"positive": [link, 0], "negative": [link, 1], "latent_image": [link, 2]}


def vace(graph, vae, inputs):
    """Each of these two nodes adds a control stream."""
    for strength in (1.0, 0.6):
        given = {"control_video": pictures(graph, 13), "reference_image": pictures(graph)}
        given |= VIDEO | {"length": 13, "strength": strength}
        inputs = conditioned(graph, "WanVaceToVideo", inputs, vae=vae, **given)
    return inputs


def camera(graph, vae, inputs):
    sizes = {name: VIDEO[name] for name in ("width", "height", "length")}
    path = graph.add("WanCameraEmbedding", camera_pose="Pan Left", **sizes)
    given = {"start_image": pictures(graph), "camera_conditions": path}
    return conditioned(graph, "WanCameraImageToVideo", inputs, vae=vae, **VIDEO, **given)


def scail(graph, vae, inputs, **given):
    given |= {"pose_video": pictures(graph, 17), "reference_image": pictures(graph, 2)}
    given |= {"pose_strength": 1.0, "pose_start": 0.0, "pose_end": 1.0}
    given |= {"video_frame_offset": 0, "previous_frame_count": 5}
    return conditioned(graph, "WanSCAILToVideo", inputs, vae=vae, **VIDEO, **given)


def scail2(graph, vae, inputs):
    given = {"pose_video_mask": pictures(graph, 17), "reference_image_mask": pictures(graph)}
    given |= {"previous_frames": pictures(graph), "replacement_mode": True}
    return scail(graph, vae, inputs, **given)


def sound(graph, vae, inputs):
    given = {"audio_encoder_output": graph.add("SeededAudioFeatures", seconds=3)}
    given |= {"ref_image": pictures(graph), "control_video": pictures(graph, 17)}
    given |= {"vae": vae, "length": 17, "video_latent": inputs["latent_image"]}
    return conditioned(graph, "WanSoundImageToVideoExtend", inputs, **given)


def animate(graph, vae, inputs):
    given = {"reference_image": pictures(graph), "face_video": pictures(graph, 2)}
    given |= {"pose_video": pictures(graph, 13), "length": 13}
    given |= {"continue_motion_max_frames": 5, "video_frame_offset": 0}
    return conditioned(graph, "WanAnimateToVideo", inputs, vae=vae, **VIDEO | given)


def references(graph, vae, inputs):
    latent = graph.add("VAEEncode", pixels=pictures(graph), vae=vae)
    prompt = graph.add("ReferenceLatent", conditioning=inputs["positive"], latent=latent)
    method = {"reference_latents_method": "index_timestep_zero"}
    prompt = graph.add("FluxKontextMultiReferenceLatentMethod", conditioning=prompt, **method)
    return inputs | {"positive": prompt}


def from_a_picture(graph, vae, inputs):
    return inputs | {"latent_image": graph.add("RandomLatent", shape="1 16 13 9"), "denoise": 0.6}


def inpainted(graph, vae, inputs):
    scaling = {"upscale_method": "bilinear", "crop": "disabled"}
    picture = graph.add("ImageScale", image=pictures(graph), width=72, height=104, **scaling)
    latent = graph.add("VAEEncode", pixels=picture, vae=vae)
    mask = graph.add("ImageToMask", image=pictures(graph), channel="red")
    return inputs | {"latent_image": graph.add("SetLatentNoiseMask", samples=latent, mask=mask)}


@dataclass(frozen=True)
class Case:
    """A family's workflow from text, the stock nodes that give it pictures, and its sizes."""

    workflow: object
    condition: object
    # These two pairs are from text, and with the pictures.
    tokens: tuple
    attentions: tuple
    width: int = 384
    heads: int = 3
    # This counts the text only where it has a stream of its own, which is never gathered.
    text: int = 0


def _wan(name):
    return workflow_of(f"wan-{name}-small", shape=frames(5), lora=0.8, sampler=NO_CFG)


_STILL = {"lora": 0.8, "sampler": NO_CFG, **IMAGE}
CASES = {
    "krea2": Case(
        workflow_of("krea2-small", **_STILL | {"shape": (1, 16, 11, 7)}),
        references, (77 + 24, 77 + 24 + 12), (2, 2), 512, 4,
    ),
    # This has no LoRA, as a CPU takes minutes to round so many patched weights to fp8.
    "chroma": Case(
        workflow_of("chroma-small", weight_dtype="fp8_e4m3fn", **_STILL | {"lora": None}),
        from_a_picture, (35, 35), (2, 2), 3072, 24, text=77,
    ),
    "anima": Case(
        workflow_of("anima-small", **_STILL),
        inpainted, (35, 35), (10, 10), heads=16,
    ),
    "cosmos": Case(
        workflow_of("cosmos-predict2-small", **_STILL), inpainted, (35, 35), (10, 10), heads=16
    ),
    "vace": Case(_wan("vace"), vace, (175, 175), (4 + 2, 4 + 2 * 2)),
    "camera": Case(_wan("camera"), camera, (175, 175), (4, 4)),
    "scail": Case(_wan("scail"), scail, (175, 175 + 2 * 35 + 5 * 12), (4, 4)),
    "scail2": Case(_wan("scail2"), scail2, (175, 175 + 2 * 35 + 5 * 12), (4, 4)),
    "s2v": Case(_wan("s2v"), sound, (175, 175 + 35 + 35 + 6 + 4), (5, 5)),
    "animate": Case(_wan("animate"), animate, (175, 175), (10, 10)),
}  # fmt: skip
SPLITS = {"ulysses 2": sequence(2), "ring 3": sequence(ring=3), "tp 2": tp(2)}
IN_CI = {("krea2", "ulysses 2"), ("scail2", "tp 2")}


def with_pictures(server, case):
    def sample(graph, inputs):
        vae = graph.add("VAELoader", vae_name=vae_file(server, "wan"))
        return graph.add("KSampler", **case.condition(graph, vae, inputs))

    return case.workflow.but(custom=sample)


def received_bytes(case, tokens, attentions, name):
    """Return what each rank receives in a call, if it holds its share of so many tokens."""
    degree, received = int(name[-1]), []
    gathered = (degree - 1) * math.ceil(tokens / degree)  # Each part is padded to the longest.
    shares = (split(count, degree) for count in (tokens, case.text, case.heads))
    for image, text, heads in zip(*shares, strict=True):
        own = len(image) + len(text)
        others, part = tokens + case.text - own, len(heads) / case.heads
        # A ring brings keys and values. Ulysses brings queries too, and the other heads' results.
        layer = 2 * others if "ring" in name else 3 * others * part + own * (1 - part)
        received.append(4 * case.width * (attentions * layer + gathered))
    return received


@pytest.mark.keeps_models
@pytest.mark.parametrize(
    ("family", "name", "pictured"),
    [
        pytest.param(
            family,
            name,
            pictured,
            id=f"{family}-{name}-{'pictures' if pictured else 'text'}",
            marks=[] if pictured and (family, name) in IN_CI else [full],
        )
        for family in CASES
        for name in SPLITS
        for pictured in (False, True)
    ],
)
def test_family_equals_stock_on_a_share_of_its_tokens_or_weights(server, family, name, pictured):
    case = CASES[family]
    workflow = with_pictures(server, case) if pictured else case.workflow
    assert server.error(workflow, STOCK, SPLITS[name]) < TOLERANCE
    reports = server.last_reports()
    if name.startswith("tp"):
        itemsize = 4 if workflow.weight_dtype == "default" else 1
        held = (fraction_held(workflow.family, r["memory"]["held"], itemsize) for r in reports)
        assert [0.4 < fraction < 0.85 for fraction in held] == [True] * 2
    else:
        expected = received_bytes(case, case.tokens[pictured], case.attentions[pictured], name)
        received = [report["traffic"]["exact"]["blocking_bytes"] for report in reports]
        assert received == pytest.approx(expected)
    if pictured:
        assert relative_error(server.stock(workflow), server.stock(case.workflow)) > 0.01


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name == "vace" else full) for name in CASES]
)
def test_auto_splits_a_run_without_cfg(server, hardware, family):
    hardware(1, 1)
    # Animate's face encoder has its real size. Beside it, small blocks are not worth a split.
    case = CASES[family]
    workflow = case.workflow if family == "animate" else with_pictures(server, case)
    assert server.error(workflow, STOCK, auto()) < TOLERANCE
    run = server.status()["run"]
    assert run["degrees"]["ulysses"] * run["degrees"]["ring"] * run["degrees"]["tp"] == 2
    assert run["verified"] is True


@full
@pytest.mark.parametrize("family", ["krea2", "anima", "vace", "scail2", "s2v"])
def test_cfg_parallel_offload_and_a_cache_together(server, family):
    workflow = with_pictures(server, CASES[family]).but(sampler=(("steps", 6),))
    assert server.error(workflow, CFG, offload(0)) < TOLERANCE
    assert [report["streamed_bytes"] > 0 for report in server.last_reports()] == [True] * 2
    alone = server.sample(workflow, cache("taylorseer"))
    ours = server.sample(workflow, cache("taylorseer"), sequence(2), offload(0))
    assert [report["skipped"] > 0 for report in server.last_reports()] == [True] * 2
    assert relative_error(ours, alone) < TOLERANCE < relative_error(alone, server.stock(workflow))
