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


def test_the_optimizer_is_left_uncalled_and_the_gradients_stay_usable(warm):
    names = "logs_and_zeroes_by_hand keeps_the_method two_optimizers with_a_closure with_lbfgs with_sparse_gradients"
    names = [*names.split(), "in_a_compiled_step"]

    def run(is_twin, **options):
        results = run_cases(
            warm, PROGRAMS / "pytorch" / "around_a_skip.py", [f"{x} {is_twin}" for x in names], **options
        )
        return dict(zip(names, (each["noted"] for each in results.values()), strict=True))

    skipped = run(is_twin=False, command=["tb-debugger", "check", "--on-fault", "skip"], status=3)
    assert all(each["weights"] for each in skipped.values())
    assert skipped == run(is_twin=True)
