"""Programs that exit with an error, switch to inference, or train on after their last line."""

import threading

import torch
from cases import run_case
from three_steps import mlp, train, x


def exit_with_7():
    train(mlp())
    raise SystemExit(7)


def inference_between_trainings():
    model = mlp()
    train(model)
    with torch.inference_mode():
        model(x[0])
        model(x[1])
    train(model)


def fault_on_a_thread_that_outlives_the_script():
    model = mlp()
    x[2] = torch.nan
    threading.Thread(target=lambda: threading.main_thread().join() or train(model)).start()


if __name__ == "__main__":
    run_case(globals())
