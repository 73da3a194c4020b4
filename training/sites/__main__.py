"""Train the site network and write it as ONNX."""

import torch

from retrieval.sites.context import OFFSETS
from training.muon import build_optimizers
from training.networks import build_parser, export_network, fit_network
from training.outline.dataset import compute_patient_fold
from training.sites.dataset import TEST_FOLD, load_scans
from training.sites.fitting import compute_loss, iterate_batches
from training.sites.network import SiteNetwork


def main() -> None:
    options = build_parser("sites", 3200, 1056, TEST_FOLD).parse_args()
    scans = [
        scan
        for scan in load_scans(options.data_directory)
        if compute_patient_fold(scan.patient) not in options.test_folds
    ]
    torch.manual_seed(0)
    batches = iterate_batches(scans, options.batch_size)
    network = SiteNetwork()
    fit_network(
        network,
        lambda: next(batches),
        compute_loss,
        options.steps,
        options.max_seconds,
        build_optimizers(network),
    )
    export_network(network, torch.zeros(4, len(OFFSETS)), options.output, {0: "points"})


if __name__ == "__main__":
    main()
