"""A loop whose steps fail where their sign is -1. The arguments are a function's name and its own."""

import json
import pickle
import sys

import torch

import tb_debugger_plugin as tbdbg

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def loss_of(x):
    return model(x.sqrt()).sum()


def train(*signs):
    for step, sign in enumerate(signs):
        optimizer.zero_grad()
        loss_of(torch.full((3, 2), float(sign))).backward()
        optimizer.step()


def is_clean():
    return bool(model.weight.isfinite().all())


def long_streak():
    try:
        train(*[-1] * 9, 1, *[-1] * 20)
    finally:
        print(is_clean())


def pause_alone(address):
    tbdbg.attach(address, wait=False, save="stops")
    train(1, *[-1] * 25, 1)
    print(is_clean())


def exit_through_handlers(address):
    tbdbg.attach(address, wait=False, on_fault="exit")
    try:
        train(1, -1, 1)
    except Exception:
        print("swallowed")
    finally:
        print("saved a checkpoint", is_clean())


def two_faults():
    try:
        train(1, -1, 1, -1, 1)
    finally:
        print("clean", is_clean())


def wrong_shape():
    train(1)
    loss_of(torch.ones(3, 5))


def check_blocks():
    def hooks():
        module = torch.nn.modules.module
        return [
            torch.Tensor.backward,
            torch.optim.SGD.step,
            torch.nn.Module._call_impl,
            torch.nn.Module.__call__,
            len(module._global_forward_hooks),
            len(model._forward_hooks),
            list(sys.meta_path),
            sys.excepthook,
        ]

    def fault_of(run, **options):
        try:
            with tbdbg.check(**options):
                run()
        except tbdbg.Fault as fault:
            copy = pickle.loads(pickle.dumps(fault))
            return {"text": str(copy), "from": repr(fault.__cause__), **copy.report}

    def nested():
        assert fault_of(lambda: train(-1))
        train(1, -1)

    before = hooks()
    found = [fault_of(lambda: train(1, 1, -1)) for _ in range(3)]
    found += [fault_of(lambda: train(1, 1)), fault_of(nested), fault_of(lambda: train(-1), save="stops")]
    found.append(fault_of(lambda: loss_of(torch.ones(3, 5)), break_on="exception"))
    try:
        fault_of(lambda: 1 / 0)
    except ZeroDivisionError:
        assert hooks() == before and is_clean()
        print(json.dumps(found))


def block_while_attached():
    try:
        with tbdbg.check():
            train(1, -1)
    except tbdbg.Fault:
        print(is_clean())
    train(1)


def giving_up(tidying):
    train(1)
    for row in range(11):
        x = torch.ones(11, 2)
        x[row] = -1
        loss = loss_of(x)
        loss.backward()
        if loss.isnan():
            if tidying == "tidy":
                optimizer.zero_grad()
            if row == 10:
                raise RuntimeError("too many NaN losses")
            optimizer.zero_grad()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
