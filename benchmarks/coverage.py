"""How much of ComfyUI's official templates the pack splits, by count and by usage.

A template counts as split if tensor, sequence or patch parallel can run it. CFG parallel alone is
no gain, since most templates run at CFG 1. Nothing is sampled, and no model is downloaded.
"""

import argparse
import logging
import sys
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment


def main(folder: Path, lists_templates: bool) -> None:
    from official_templates import Template, read_templates
    from template_outcomes import Outcome, comfyui_version, judge

    logging.disable(logging.WARNING)  # Without a server, ComfyUI's nodes warn as they load.
    found: dict[Outcome, dict[str, list[Template]]] = {key: defaultdict(list) for key in Outcome}
    for template in read_templates(folder):
        finding = judge(template)
        found[finding.outcome][finding.cause].append(template)

    def usage(templates: list[Template]) -> int:
        return sum(template.usage for template in templates)

    def having(*outcomes: Outcome) -> list[Template]:
        return [t for outcome in outcomes for group in found[outcome].values() for t in group]

    def print_row(label: str, templates: list[Template], among: list[Template]) -> None:
        by_count = len(templates) / max(len(among), 1)
        by_usage = usage(templates) / max(usage(among), 1)
        print(f"{label:70}{len(templates):4}{by_count:8.1%}{usage(templates):8}{by_usage:8.1%}")

    def print_outcome(outcome: Outcome, among: list[Template]) -> None:
        print_row(outcome.value, having(outcome), among)
        for cause, templates in sorted(found[outcome].items(), key=lambda pair: -usage(pair[1])):
            print_row(f"  {cause}", templates, among)
            for template in templates if lists_templates else ():
                print_row(f"    {template.name}", [template], among)

    judged = [key for key in Outcome if key not in (Outcome.TOO_NEW, Outcome.NO_MODEL)]
    loadable = having(*judged)
    title = f"Of the templates that ComfyUI {comfyui_version()} can load"
    print(f"{title:70}{'count':>12}{'usage':>16}")
    for outcome in judged:
        print_outcome(outcome, loadable)
    print_row("split in all", having(Outcome.WRITTEN, Outcome.INFERRED), loadable)
    print("\nOf all templates that sample a model")
    print_outcome(Outcome.TOO_NEW, [*loadable, *having(Outcome.TOO_NEW)])
    print("\nOf all templates")
    print_outcome(Outcome.NO_MODEL, having(*Outcome))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = f"default: the one in {environment.TEMPLATES.pin}, from PyPI"
    parser.add_argument("--templates", type=Path, metavar="FOLDER", help=default)
    parser.add_argument("--list", action="store_true", help="name each template")
    arguments = parser.parse_args()
    if arguments.templates and not (arguments.templates / "index.json").exists():
        parser.error(f"{arguments.templates} has no index.json. Name the templates' own folder.")
    environment.enter()
    main(arguments.templates or environment.unpack(environment.TEMPLATES), arguments.list)
