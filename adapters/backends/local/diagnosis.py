"""Checks local models for `agentspec doctor`, without fetching their weights."""

from collections.abc import Iterator, Mapping
from importlib.metadata import PackageNotFoundError, version

from agentspec.adapters.backends.local.planning import plan_models
from agentspec.config import LocalModelSettings
from agentspec.core.errors import SetupError
from agentspec.core.findings import DoctorFinding
from agentspec.engine import devices, machine
from agentspec.engine.gpu.paths import PATHS
from agentspec.engine.plan import ModelLoadPlan


def examine_device() -> Iterator[DoctorFinding]:
    yield DoctorFinding("ok", "packages", ", ".join(map(_versioned, ("torch", "transformers", "triton"))))
    device, why = devices.choose_device("auto")
    free = f"{devices.free_memory(device) / 1e9:.1f} GB free"
    yield DoctorFinding("ok", "device", f'"auto" is {devices.described(device)} with {free}: {why}')


def examine_models(entries: Mapping[str, LocalModelSettings]) -> Iterator[DoctorFinding]:
    try:
        plans = plan_models(entries)
    except SetupError as error:
        if len(entries) > 1:  # to show whose fault it is
            for name, entry in entries.items():
                yield from examine_models({name: entry})
        subject = f"models.{next(iter(entries))}" if len(entries) == 1 else "local models"
        yield DoctorFinding("FAIL", subject, str(error))
        return
    for name, planned in plans.items():
        yield from _examine(f"models.{name}", planned.plan)
        if planned.host_bytes:
            yield DoctorFinding(
                "ok", f"models.{name}", f"{planned.host_bytes / 1e9:.1f} GB of host memory for evicted KV"
            )
        if planned.draft:
            yield from _examine(f"models.{name} draft", planned.draft)


def _examine(subject: str, plan: ModelLoadPlan) -> Iterator[DoctorFinding]:
    wider = "16 bits" if plan.runner == "gpu" else "int8"
    precision = f"its own mix of int4 and {wider}" if plan.mixed else plan.precision
    place = f"{plan.checkpoint.name} in {precision} on {plan.device} ({plan.device_reason})"
    sizes = (
        f"{plan.weight_bytes / 1e9:.1f} GB of weights, KV for {plan.capacity:,} tokens ({plan.kv_bytes / 1e9:.1f} GB)"
    )
    yield DoctorFinding("ok", subject, f"{place}, on the {plan.runner} runner: {sizes}")
    if plan.runner == "gpu":
        for name, (on, why) in plan.check_paths().items():
            if on:
                yield DoctorFinding("ok", subject, f"with {PATHS[name]}: {why}")
            else:
                yield DoctorFinding("note", subject, f"without {PATHS[name]}: {why}")
    elif plan.runner == "tuned":
        from agentspec.engine.kernels.cpu import instruction_sets

        best = f"the {instruction_sets()[0]} kernels, the widest that this CPU runs"
        yield DoctorFinding("ok", subject, f"with {best}; {machine.usable_cores()} cores are usable")
    else:
        yield DoctorFinding("note", subject, f"with transformers' own classes, which are slower: {plan.why_general}")
    yield DoctorFinding(
        "ok", subject, "its weights are not checked here: `agentspec serve` compares it with transformers"
    )


def _versioned(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"
