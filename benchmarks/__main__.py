"""`make bench` runs these benchmarks on 2 ranks. Those of the trainer need its packages."""

from benchmarks.harness import each_of, run

_MODULES = ("muon_step", "overlap", "hsdp_step", "host_time", "checkpoint", "trainer_parts", "model_step")

run(each_of(*(f"benchmarks.{module}:measure" for module in _MODULES)))
