"""Under `--on-fault skip`, a job ends with the bits of a twin that leaves the bad update out by itself."""

from support.harness import PROGRAMS
from support.many_cases import run_cases

CASES = "bad_loss", "bad_gradient", "under_a_scaler", "under_a_trainer", "under_lightning"


def test_training_goes_on_as_if_the_bad_update_had_been_left_out(warm):
    def run(is_twin, **options):
        path = PROGRAMS / "pytorch" / "skipped_updates.py"
        results = run_cases(
            warm, path, [f"{name} {is_twin}" for name in CASES], interpreter="torch-trainers", **options
        )
        return dict(zip(CASES, results.values(), strict=True))

    skipped = run(is_twin=False, command=["tb-debugger", "check", "--on-fault", "skip", "--save", "stops"], status=3)
    twins = run(is_twin=True)
    assert all(each["noted"] for each in twins.values())
    assert [name for name in CASES if skipped[name]["noted"] != twins[name]["noted"]] == []
    assert skipped["under_a_trainer"]["stderr"].count("It is in example 53 of") == 2 * len(CASES)
