"""A workflow whose steps a feature cache can skip, and each method's node."""

from support.workflows import cache, workflow_of


def steps(count, sampler="euler"):
    return {"sampler": (("steps", count), ("sampler_name", sampler), ("scheduler", "simple"))}


def small_steps(graph, model):
    return graph.add("SmallSteps", model=model)


FLUX = workflow_of("flux-small", model=small_steps, **steps(9))
METHODS = {
    "teacache": cache("teacache", 0.5),
    "first_block": cache("first_block", 0.3),
    "taylorseer": cache("taylorseer"),
    "per block": cache("taylorseer", per_block=True),
}
