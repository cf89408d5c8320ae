"""Run a recipe. Its own flags follow it, and `--help` after it lists them.

cifar10 MODEL, cifar100 MODEL    the laboratory, as in: cifar10 resnet32 --methods auglocal
cifar10 PAPER                    a published result: dgl, softhebb or mono-forward
compress cifar10, or cifar100    repair a compressed pretrained net; it needs timm
fashion-mnist JOB                distilling, transformer, without-teacher, founding,
                                 isolated-supcon, lenet-feedback, predsim-mlp,
                                 self-supervised or forward-forward
digits                           the demo
"""

import sys
from importlib import import_module

STUDIES = ("distilling", "transformer", "without-teacher", "founding")
SCRIPTS = ("isolated-supcon", "lenet-feedback", "predsim-mlp", "self-supervised", "forward-forward")


def main():
    match sys.argv[1:3]:
        case ["cifar10", ("dgl" | "softhebb" | "mono-forward") as paper]:
            module, words = f"published.{paper.replace('-', '_')}", 2
        case ["cifar10" | "cifar100", *_]:
            module, words = "cifar.lab", 0
        case ["fashion-mnist", job] if job in STUDIES:
            module, words = "fashion.few_label_studies", 1
        case ["fashion-mnist", job] if job in SCRIPTS:
            module, words = f"fashion.{job.replace('-', '_')}", 2
        case ["compress", *_]:
            module, words = "compress.study", 1
        case ["digits", *_]:
            module, words = "demo", 1
        case ["-h" | "--help"]:
            return print(__doc__)
        case found:
            sys.exit(f"Expected a recipe, found {' '.join(found) or 'none'}. {__doc__}")
    del sys.argv[1 : 1 + words]
    return import_module(f"recipes.{module}").main()


if __name__ == "__main__":
    main()
