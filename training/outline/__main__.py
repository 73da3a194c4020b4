"""Train the outline network and write it as ONNX."""

import torch

from retrieval.lesion.outline.patch import PATCH_SIZE
from training.muon import build_optimizers
from training.networks import DEVICE, build_parser, export_network, fit_network
from training.outline.dataset import TEST_FOLD, load_backgrounds, load_cubes
from training.outline.fitting import compute_loss, iterate_batches
from training.outline.network import OutlineNetwork
from training.outline.nodules import NoduleSampler
from training.outline.painting import LesionPainter


def main() -> None:
    options = build_parser("outline", 6000, 8, TEST_FOLD).parse_args()
    folds = set(range(5)) - set(options.test_folds)
    torch.manual_seed(0)
    with DEVICE:
        nodules = NoduleSampler(load_cubes(options.data_directory / "lidc-cubes", folds))
        painter = LesionPainter(load_backgrounds(options.data_directory / "organs"))
    batches = iterate_batches(nodules, painter, options.batch_size)
    network = OutlineNetwork()
    fit_network(
        network,
        lambda: next(batches),
        compute_loss,
        options.steps,
        options.max_seconds,
        build_optimizers(network),
    )
    export_network(network, torch.ones(1, 4, *[PATCH_SIZE] * 3), options.output)


if __name__ == "__main__":
    main()
