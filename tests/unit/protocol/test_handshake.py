"""The proof that each side holds the token."""

from tb_debugger_plugin.protocol import handshake


def test_a_proof_holds_for_one_token_one_handshake_and_one_side():
    program, other = handshake.ProgramSide("sesame"), handshake.ProgramSide("sesame")
    server, again = (handshake.ServerSide("sesame", dict(program.opening)) for _ in range(2))
    answer = dict(server.answer)
    (chunk,) = program.first_chunks(answer)
    assert program.is_proved_by(answer) and server.is_proved_by(chunk)
    assert not other.is_proved_by(answer) and not again.is_proved_by(chunk)
    assert not any(server.is_proved_by(each.encode()) for each in answer.values())
    tokenless = handshake.ProgramSide(None)
    assert not tokenless.is_proved_by(dict(handshake.ServerSide("", dict(tokenless.opening)).answer))
