"""What inference does with each of ComfyUI 0.30.0's transformers that has no written policy.

tests/ranks/test_inference.py holds every entry to a tiny form of its class, on real ranks.
"""

from typing import NamedTuple

TOKENS, ATTENTION = "tokens", "attention alone"


class Inferred(NamedTuple):
    """One class's outcome.

    Attributes:
        name: Its name in the tests and in docs/families.md.
        sequence: What sequence parallel splits: `TOKENS`, `ATTENTION` or nothing.
        tensor: Whether tensor parallel cuts at least two thirds of its blocks' weights.
    """

    name: str
    sequence: str | None
    tensor: bool


INFERRED = {
    f"comfy.ldm.{name}": outcome
    for name, outcome in {
        "ace.ace_step15.AceStepConditionGenerationModel": Inferred("ACE-Step 1.5", ATTENTION, True),
        "ace.model.ACEStepTransformer2DModel": Inferred("ACE-Step", None, False),
        "audio.dit.AudioDiffusionTransformer": Inferred("Stable Audio", TOKENS, True),
        "aura.mmdit.MMDiT": Inferred("AuraFlow", TOKENS, True),
        "boogu.model.BooguTransformer2DModel": Inferred("Boogu", TOKENS, True),
        "chroma_radiance.model.ChromaRadiance": Inferred("Chroma Radiance", TOKENS, True),
        "cogvideo.model.CogVideoXTransformer3DModel": Inferred("CogVideoX", TOKENS, True),
        "cosmos.model.GeneralDIT": Inferred("Cosmos", TOKENS, True),
        "ernie.model.ErnieImageModel": Inferred("Ernie Image", TOKENS, True),
        "genmo.joint_model.asymm_models_joint.AsymmDiTJoint": Inferred("Mochi", ATTENTION, True),
        "hidream.model.HiDreamImageTransformer2DModel": Inferred("HiDream", TOKENS, False),
        "hidream_o1.model.HiDreamO1Transformer": Inferred("HiDream O1", ATTENTION, False),
        "hunyuan3d.model.Hunyuan3Dv2": Inferred("Hunyuan3D 2", TOKENS, True),
        "hunyuan3dv2_1.hunyuandit.HunYuanDiTPlain": Inferred("Hunyuan3D 2.1", TOKENS, False),
        "hydit.models.HunYuanDiT": Inferred("HunyuanDiT", TOKENS, True),
        "ideogram4.model.Ideogram4Transformer2DModel": Inferred("Ideogram 4", TOKENS, True),
        "joyimage.model.JoyImageTransformer3DModel": Inferred("JoyImage", TOKENS, True),
        "kandinsky5.model.Kandinsky5": Inferred("Kandinsky 5", TOKENS, True),
        "lens.model.LensTransformer2DModel": Inferred("Lens", TOKENS, True),
        "lumina.model.NextDiTPixelSpace": Inferred("Z-Image in pixels", TOKENS, True),
        "mage_flow.model.MageFlowTransformer2DModel": Inferred("MageFlow", TOKENS, True),
        "omnigen.omnigen2.OmniGen2Transformer2DModel": Inferred("OmniGen2", TOKENS, True),
        "pixeldit.model.PixDiT_T2I": Inferred("PixelDiT", TOKENS, True),
        "pixeldit.pid.PidNet": Inferred("PiD", TOKENS, True),
        "seedvr.model.NaDiT": Inferred("SeedVR2", ATTENTION, True),
        "triposplat.model.LatentSeqMMFlowModel": Inferred("TripoSplat", TOKENS, False),
        "wan.model.HumoWanModel": Inferred("HuMo", ATTENTION, True),
        "wan.model_wandancer.WanDancerModel": Inferred("WanDancer", TOKENS, True),
    }.items()
}


def is_split(class_name: str) -> bool:
    """Attention alone does not count, since the planner may expect no gain from it."""
    outcome = INFERRED.get(class_name)
    return outcome is not None and (outcome.sequence == TOKENS or outcome.tensor)
