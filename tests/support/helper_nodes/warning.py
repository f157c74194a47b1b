"""Nodes that warn as other code does: in ComfyUI's process, and in the workers."""

import logging

from .basics import ANY, node


@node(("MODEL",), model="MODEL", lines="INT")
def WarnsInComfyUI(model, lines):
    def wrapper(apply_model, args):
        for line in range(lines):
            logging.warning("A pack has found %d things", line)
        logging.getLogger("distri").warning("Distri: a warning that is yet to be written")
        return apply_model(args["input"], args["timestep"], **args["c"])

    model = model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return (model,)


@node(("MODEL",), model="MODEL")
def WarnsInWorkers(model):
    def replacement(args, extra):
        logging.warning("A block has warned")
        return extra["original_block"](args)

    model = model.clone()
    model.set_model_patch_replace(replacement, "dit", "double_block", 0)
    return (model,)


@node(("GUIDER",), guider="GUIDER", scales="STRING")
def CfgByStep(guider, scales):
    """Have a CFGGuider take these scales, one after another."""
    predict, remaining = guider.predict_noise, iter(scales.split())

    def predict_noise(*args, **kwargs):
        guider.set_cfg(float(next(remaining)))
        return predict(*args, **kwargs)

    guider.predict_noise = predict_noise
    return (guider,)


@node((), output=True, after=ANY)
def WarnsOutsideARun(after):
    logging.getLogger("distri").warning("Distri: this belongs to no run")
    return {"ui": {}}
