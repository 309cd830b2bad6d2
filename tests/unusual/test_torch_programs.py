import pytest
from accelerators import CUDA
from unusual_torch import CUDA_PROGRAMS, PROGRAMS, START


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_the_same_in_every_mode(same_in_every_mode, name):
    same_in_every_mode("torch", START, PROGRAMS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS | CUDA_PROGRAMS)
def test_a_program_does_the_same_in_every_mode_on_cuda(same_in_every_mode, name):
    same_in_every_mode("torch", CUDA, START, (PROGRAMS | CUDA_PROGRAMS)[name])


def test_a_program_that_fails_does_so_in_every_mode(same_in_every_mode):
    same_in_every_mode("torch", START, "train()\nraise SystemExit(7)", status=7)
