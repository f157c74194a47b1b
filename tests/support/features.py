"""Workflows that use one feature of ComfyUI each."""

from support.workflows import Workflow, workflow_of

SD15 = Workflow(shape=(1, 4, 27, 8))
SDXL = Workflow("sdxl-small", shape=(1, 4, 13, 5))
FLUX, SD3, WAN = workflow_of("flux-small"), workflow_of("sd3-small"), workflow_of("wan-small")
HUNYUAN = workflow_of("hunyuan-small")
_LOADER = ["1", 0]


def with_node(name, /, **inputs):
    return lambda graph, model: graph.add(name, model=model, **inputs)


def picture(graph, workflow, output):
    node, _ = graph.add("RandomPicture", shape=" ".join(map(str, workflow.shape)))
    return [node, ("image", "mask", "latent").index(output)]


def controlled(workflow, *controls, steps=2):
    """Add ControlNets, each as its kind and the shares of the run where it starts and ends."""

    def sample(graph, inputs):
        prompts = {name: inputs[name] for name in ("positive", "negative")}
        for seed, (kind, start, end) in enumerate(controls):
            node, _ = graph.add(
                "ControlNetApplyAdvanced",
                control_net=graph.add("RandomControl", model=_LOADER, kind=kind, seed=seed),
                image=picture(graph, workflow, "image"),
                **{"strength": 0.7, "start_percent": start, "end_percent": end, **prompts},
            )
            prompts = {"positive": [node, 0], "negative": [node, 1]}
        if workflow.custom:
            return workflow.custom(graph, inputs | prompts)
        return graph.add("KSampler", **inputs | prompts)

    return workflow.but(custom=sample, sampler=(("steps", steps),))


def from_picture(workflow, masked):
    def latent(graph, empty):
        samples = graph.add(
            "LatentAdd", samples1=empty, samples2=picture(graph, workflow, "latent")
        )
        if not masked:
            return samples
        return graph.add(
            "SetLatentNoiseMask", samples=samples, mask=picture(graph, workflow, "mask")
        )

    return workflow.but(latent=latent, sampler=(("denoise", 0.7),))


def and_prompt(node, tokens=77, **inputs):
    """Return a workflow for SD 1.5 with a second prompt, which `node` limits."""

    def positive(graph, prompt):
        other = graph.add("SeededConditioning", seed=5, tokens=tokens, width=768, pooled=0)
        given = {name: value(graph) if callable(value) else value for name, value in inputs.items()}
        other = graph.add(node, conditioning=other, **given)
        return graph.add("ConditioningCombine", conditioning_1=prompt, conditioning_2=other)

    return SD15.but(positive=positive)


def area(height):
    return and_prompt("ConditioningSetArea", width=64, height=height, x=0, y=8, strength=1.0)


def other_model(graph):
    return graph.add("CheckpointLoaderSimple", ckpt_name="other.safetensors")


def hooked(workflow, as_model=False, keyframes=False):
    def positive(graph, prompt):
        if as_model:
            source = {"ckpt_name": "other.safetensors", "strength_model": 0.3}
            hooks = graph.add("CreateHookModelAsLoraModelOnly", **source)
        else:
            source = {"lora_name": f"{workflow.family}.safetensors", "strength_model": 0.9}
            hooks = graph.add("CreateHookLoraModelOnly", **source)
        if keyframes:
            first = graph.add("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
            both = graph.add(
                "CreateHookKeyframe", strength_mult=-0.5, start_percent=0.3, prev_hook_kf=first
            )
            hooks = graph.add("SetHookKeyframes", hooks=hooks, hook_kf=both)
        settings = {"strength": 1.0, "set_cond_area": "default", "hooks": hooks}
        return graph.add("ConditioningSetProperties", cond_NEW=prompt, **settings)

    return workflow.but(positive=positive, sampler=(("steps", 3),))


def guided(guider, **links):
    """Sample with a guider, whose inputs `links` gives as the names of prompts, or as values."""

    def sample(graph, inputs):
        third = graph.add("SeededConditioning", seed=3, tokens=77, width=4096, pooled=2048)
        known = inputs | {"third": third}
        given = {name: v(graph) if callable(v) else known.get(v, v) for name, v in links.items()}
        schedule = {"scheduler": "simple", "steps": 2, "denoise": 1}
        return graph.add(
            "SamplerCustomAdvanced",
            noise=graph.add("RandomNoise", noise_seed=7),
            guider=graph.add(guider, model=inputs["model"], **given),
            sampler=graph.add("KSamplerSelect", sampler_name="euler"),
            sigmas=graph.add("BasicScheduler", model=inputs["model"], **schedule),
            latent_image=inputs["latent_image"],
        )

    return SD3.but(custom=sample)


def skipping(workflow, double, single="", node="SkipLayerGuidanceDiT"):
    inputs = {"double_layers": double, "single_layers": single}
    inputs |= {"start_percent": 0.0, "end_percent": 1.0}
    if not node.endswith("Simple"):
        inputs |= {"scale": 2.0, "rescaling_scale": 0.0}
    return workflow.but(model=with_node(node, **inputs))


def deep_shrink(after_skip, block):
    inputs = {"block_number": block, "downscale_factor": 1.5, "downscale_after_skip": after_skip}
    inputs |= {"start_percent": 0.0, "end_percent": 0.35}
    inputs |= {"downscale_method": "bicubic", "upscale_method": "bicubic"}
    return SD15.but(model=with_node("PatchModelAddDownscale", **inputs))


def windows(dim):
    return with_node(
        "ContextWindowsManual",
        **{"context_length": 3, "context_overlap": 1, "context_schedule": "standard_static"},
        **{"context_stride": 1, "closed_loop": False, "fuse_method": "pyramid", "dim": dim},
        **{"freenoise": False, "cond_retain_index_list": "", "split_conds_to_windows": False},
        **{"latent_retain_index_list": "", "causal_window_fix": False},
    )


def _merged(graph, model):
    return graph.add("ModelMergeSimple", model1=model, model2=other_model(graph), ratio=0.7)


def _pag_and_free_u(graph, model):
    model = graph.add("FreeU_V2", model=model, b1=1.3, b2=1.4, s1=0.9, s2=0.2)
    return graph.add("PerturbedAttentionGuidance", model=model, scale=3.0)


def _easy_cache(graph, model):
    inputs = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
    return graph.add("EasyCache", model=graph.add("SmallSteps", model=model), **inputs)


_NAG = with_node("NAGuidance", nag_scale=5.0, nag_alpha=0.5, nag_tau=1.5)
_MASK = {"strength": 1.0, "set_cond_area": "default"}
_BOTH = {"positive": "positive", "negative": "negative"}

UNET = {
    "controlnet": controlled(SD15, ("unet", 0, 1)),
    "controlnets in turn": controlled(SD15, ("unet", 0, 0.6), ("unet", 0.3, 0.8), steps=4),
    "control-lora": controlled(SD15, ("lora", 0, 1)).but(lora=0.8),
    "t2i adapter": controlled(SD15, ("t2i", 0, 1)),
    "t2i adapter, odd size": controlled(SD15, ("t2i, short", 0, 1)),
    "gligen": SD15.but(positive=lambda graph, c: graph.add("WithGligen", conditioning=c)),
    "inpainting": from_picture(SD15, masked=True),
    "image to image": from_picture(SD15, masked=False),
    "area": area(200),
    "small area": area(64),
    "masked prompt": and_prompt(
        "ConditioningSetMask", mask=lambda graph: picture(graph, SD15, "mask"), **_MASK
    ),
    "long scheduled prompt": and_prompt("ConditioningSetTimestepRange", 385, start=0.0, end=0.4),
    "merge": SD15.but(model=_merged),
    "hook lora": hooked(SD15).but(lora=0.5),
    "hook keyframes, unbatched": hooked(SD15, keyframes=True).but(negative_tokens=385),
    "model as hook": hooked(SD15, as_model=True),
    "pag": SD15.but(model=with_node("PerturbedAttentionGuidance", scale=3.0)),
    "freeu": SDXL.but(model=with_node("FreeU", b1=1.1, b2=1.2, s1=0.9, s2=0.2)),
    "freeu 2 and pag": SDXL.but(model=_pag_and_free_u, shape=(2, 4, 13, 3)),
    "deep shrink": deep_shrink(after_skip=True, block=3),
    "deep shrink before the skip": deep_shrink(after_skip=False, block=1),
    "nag": SD15.but(model=_NAG),
    "image prompt": SD15.but(model=with_node("ImagePrompt"), shape=(2, 4, 25, 3)),
    "steered from the host": SD15.but(model=with_node("SteeredFromTheHost")),
    "batch clamp": SD15.but(model=with_node("BatchClamp"), sampler=(("steps", 1),)),
    "context in place": SD15.but(model=with_node("ContextInPlace")),
    "skip in place": SD15.but(model=with_node("SkipInPlace")),
    "longer keys": SD15.but(model=with_node("LongerKeys")),
}
TRANSFORMER = {
    "skipped layers, sd3": skipping(SD3, "0, 3"),
    "nested guider": guided(
        "DualCFGGuider",
        **{"cond1": "positive", "cond2": "third", "negative": "negative"},
        **{"cfg_conds": 3.0, "cfg_cond2_negative": 2.0, "style": "nested"},
    ),
    "basic guider": guided("BasicGuider", conditioning="positive"),
    "cfg guider": guided("CFGGuider", cfg=2.0, **_BOTH),
    "perp-neg guider": guided(
        "PerpNegGuider", empty_conditioning="third", cfg=3.0, neg_scale=1.0, **_BOTH
    ),
    "after blocks, sd3": SD3.but(model=with_node("AfterBlocks"), negative_tokens=1),
    "sd3.5 controlnet": controlled(SD3, ("sd35", 0, 1)).but(lora=0.8),
    "flux controlnet": controlled(FLUX, ("flux", 0, 1), ("flux", 0, 0.3)),
    "skipped layers, flux": skipping(FLUX, "0", "1"),
    "skipped layers and controlnet": controlled(skipping(FLUX, "0, 1", "1"), ("flux", 0, 1)),
    "after blocks, flux": FLUX.but(model=with_node("AfterBlocks")),
    "after blocks, one word": FLUX.but(model=with_node("AfterBlocks"), negative_tokens=1),
    "block run twice": FLUX.but(model=with_node("BlockTwice")),
    "flux hook lora": hooked(FLUX),
    "flux inpainting": from_picture(FLUX, masked=True),
    "easy cache": FLUX.but(model=_easy_cache, sampler=(("steps", 6),)),
    "flux nag": FLUX.but(model=_NAG),
    "skipped layers, hunyuan": skipping(HUNYUAN, "1", "0, 1"),
    "after blocks, hunyuan": HUNYUAN.but(model=with_node("AfterBlocks")),
    "skipped layers, wan": skipping(WAN, "0, 2", node="SkipLayerGuidanceDiTSimple"),
    "after blocks, wan": WAN.but(model=with_node("AfterBlocks")),
    "context windows": WAN.but(model=windows(dim=2), shape=(1, 16, 6, 6, 4)),
}


def provide_files(server):
    for family in ("sd15-small", "flux-small"):
        server.lora(family)
    server.file("sd15-small", name="other", seed=1)
