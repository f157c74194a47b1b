"""Hides the written policies from the host, and has inference make a mistake."""

import sys
from dataclasses import replace

from .basics import node

_originals = {}


def _pack_module(name):
    return next(module for key, module in list(sys.modules.items()) if key.endswith(name))


def _with_the_text_last(infer):
    def mistaken(*arguments):
        policy = infer(*arguments)
        return replace(policy, stacks=[replace(stack, text_first=False) for stack in policy.stacks])

    return mistaken


@node((), output=True, hide="BOOLEAN", mistaken="BOOLEAN", nonce="INT")
def HidePolicies(hide, mistaken, nonce):
    """It holds for the models that load after it. Workers take the policy that the host sends."""
    policies = _pack_module(".parallel_core.policies").BY_CLASS
    inference = _pack_module(".remote_model.policy_inference")
    written = _originals.setdefault("policies", dict(policies))
    infer = _originals.setdefault("infer", inference.infer_for)
    policies.clear()
    policies.update({} if hide else written)
    inference.infer_for = _with_the_text_last(infer) if mistaken else infer
    return {"ui": {}}
