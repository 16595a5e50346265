"""Fashion-MNIST at epsilon 3: ten sites with shared or full noise, against pooled DP-SGD."""

import warnings

import fashion
import torch
from harness import accuracy, header, module, row, scratch, simulate
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

import blindsum
from blindsum_common.job.load import load_job
from blindsum_common.job.spec import Job

JOB = fashion.EXAMPLE / "job.toml"
CHUNK = 128  # Examples whose gradients Opacus holds at once.


def pooled(
    task: blindsum.Task, job: Job, images: Tensor, labels: Tensor
) -> tuple[nn.Module, float, float]:
    """The job's training, by Opacus on all rows. Returns the model, its epsilon and its noise."""
    training, privacy, rate = job.training, job.privacy, job.privacy.sample_rate
    sigma = get_noise_multiplier(
        target_epsilon=privacy.epsilon,
        target_delta=privacy.delta,
        sample_rate=rate,
        steps=training.rounds,
        accountant="rdp",
        epsilon_tolerance=0.001,
    )
    torch.manual_seed(job.seed)
    model = task.model()
    averaged = AveragedModel(model)
    private = GradSampleModule(model)
    optimizer = DPOptimizer(
        torch.optim.SGD(
            model.parameters(), training.server_learning_rate, training.server_momentum
        ),
        noise_multiplier=sigma,
        max_grad_norm=privacy.clip,
        expected_batch_size=round(rate * len(labels)),
    )
    accountant = RDPAccountant()
    for step in range(1, training.rounds + 1):
        chunks = (torch.rand(len(labels)) < rate).nonzero().flatten().split(CHUNK)
        for chunk in chunks:
            task.loss(private, [images[chunk], labels[chunk]]).mean().backward()
            optimizer.signal_skip_step(chunk is not chunks[-1])
            optimizer.step()
            optimizer.zero_grad()
        accountant.step(noise_multiplier=sigma, sample_rate=rate)
        if step > training.rounds * (1 - training.average):
            averaged.update_parameters(model)
    return averaged, accountant.get_epsilon(privacy.delta), sigma


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--rounds", type=int, help="in place of the job's")
    arguments = parser.parse_args()
    overrides = {"training.rounds": arguments.rounds} if arguments.rounds else {}
    warnings.filterwarnings("ignore", "Full backward hook is firing|Optimal order is the largest")
    task = module(fashion.EXAMPLE / "task.py").Fashion()
    with scratch() as folder:
        sites = fashion.files.prepare(arguments.data, folder)
        test = task.data(folder / "test.safetensors")

        def report(name: str, model: nn.Module, epsilon: float, sigma: float) -> None:
            row(name, f"{epsilon:.2f}", f"{sigma:.3f}", f"{accuracy(task, model, test):.2%}")

        def federate(mode: str) -> None:
            run = simulate(JOB, sites, overrides | {"privacy.noise_mode": mode})
            spent = run.summary.epsilon, run.summary.noise_multiplier
            report(f"Ten sites, {mode} noise", run.model(task), *spent)

        header("Training", "Epsilon", "Noise multiplier", "Test accuracy")
        federate("shared")
        parts = [task.data(path).tensors for path in sites.values()]
        trained = pooled(task, load_job(JOB, overrides), *map(torch.cat, zip(*parts, strict=True)))
        report("Pooled DP-SGD (Opacus)", *trained)
        federate("full")


if __name__ == "__main__":
    main()
