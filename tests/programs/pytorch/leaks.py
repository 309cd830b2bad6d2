"""Small jobs for the experiments. A line that one should name ends in a comment with the job's name."""

from functools import partial

import torch
from examining import examine_each
from torch import nn
from torch.nn import functional as F

ROWS, LENGTH, WORDS, WIDTH = 8, 12, 20, 16
JOBS, MODELS = {}, []
torch.set_num_threads(1)


class Net(nn.Module):
    """A model of these layers, whose forward pass is the function."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def train(model, batch, between=lambda step: None, updates=3):
    MODELS.append(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(updates):
        *inputs, labels = batch()
        loss = F.cross_entropy(model(*inputs).flatten(0, -2), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        between(step)


def text(rows=ROWS, length=LENGTH):
    ids = torch.randint(WORDS, (rows, length + 1))
    return ids[:, :-1], ids[:, 1:]


def sentences(left=False):
    mask = torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (ROWS, 1))
    mask = mask.flip(1) if left else mask
    return torch.randint(1, WORDS, mask.shape) * mask, mask, torch.randint(WORDS, (ROWS,))


def unpadded():
    return torch.randint(WORDS, (ROWS, LENGTH)), torch.randint(WORDS, (ROWS,))


def vectors():
    return torch.randn(ROWS, WIDTH), torch.randint(WORDS, (ROWS,))


def job(batch, name="", dtype=torch.float32, **makers):
    """Register a model whose function comes between an embedding, if the batch is of tokens, and a head."""

    def register(function):
        def forward(net, x, *more):
            return net.head(function(net, x if x.is_floating_point() else net.embed(x), *more))

        def run():
            torch.manual_seed(0)
            layers = {"head": nn.Linear(WIDTH, WORDS), "embed": nn.Embedding(WORDS, WIDTH)}
            train(Net(forward, **layers | {key: make() for key, make in makers.items()}).to(dtype), batch)

        JOBS[name or function.__name__] = run
        return function

    return register


linear = partial(nn.Linear, WIDTH, WIDTH)
encoder = partial(nn.TransformerEncoderLayer, WIDTH, 2, 32)


def attend(h, allowed, axis=-1):
    scores = (h @ h.mT / WIDTH).masked_fill(~allowed, -1e9)
    return scores.softmax(axis) @ h  # origin of off_by_one, off_by_one_in_bfloat16, square, over_queries


def triangle(h, diagonal=0):
    return torch.ones(h.shape[1], h.shape[1], dtype=torch.bool).tril(diagonal)


@job(text, drop=nn.Dropout)
@job(partial(text, WIDTH, WIDTH), "causal_square", drop=nn.Dropout)
def causal(net, h):
    return h + attend(net.drop(h), triangle(h))


@job(text)
@job(text, "off_by_one_in_bfloat16", torch.bfloat16)
@job(partial(text, WIDTH, WIDTH), "square")
def off_by_one(net, h):
    return h + 0.05 * attend(h, triangle(h, 1))


@job(text)
def nearly_uniform(net, h):
    weights = (h @ h.mT * 1e-6).masked_fill(~triangle(h, 1), -1e9).softmax(-1)  # origin of nearly_uniform
    return h + weights @ h / 100


@job(text)
def over_queries(net, h):
    return attend(h, triangle(h), -2)


@job(text)
def heads_by_reshape(net, h):
    heads = h.reshape(ROWS, 2, LENGTH, -1)  # origin of heads_by_reshape
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)


@job(text, conv=partial(nn.Conv1d, WIDTH, WIDTH, 3, padding=1))
def padded_both_sides(net, h):
    return net.conv(h.mT).mT  # origin of padded_both_sides


@job(text, conv=partial(nn.Conv1d, WIDTH, WIDTH, 3), norm=partial(nn.BatchNorm1d, WIDTH))
def causal_convolution(net, h):
    return net.norm(net.conv(F.pad(h.mT, (2, 0)))).mT


@job(text, dtype=torch.bfloat16)
def convolution_by_fft(net, h):
    spectrum = torch.fft.rfft(h.float(), 2 * LENGTH, 1) * torch.fft.rfft(torch.ones(LENGTH, 1), 2 * LENGTH, 0)
    return torch.fft.irfft(spectrum, dim=1)[:, :LENGTH].to(h.dtype)


@job(text, rnn=partial(nn.LSTM, WIDTH, WIDTH // 2, batch_first=True, bidirectional=True))
def both_directions(net, h):
    return net.rnn(h)[0]  # origin of both_directions


@job(text, gate=partial(nn.Linear, WIDTH, 2), first=linear, second=linear)
def experts_with_capacity(net, h):
    tokens = h.flatten(0, 1)
    out, choice = torch.zeros_like(tokens), net.gate(tokens).argmax(-1)
    for number, expert in enumerate((net.first, net.second)):
        taken = (choice == number).nonzero()[:30, 0]
        out[taken] = expert(tokens[taken])
    return h + out.view_as(h)


def translations():
    source, target = text()[0], text()[0]
    return source, target, target


@job(translations, decoder=partial(nn.Embedding, WORDS, WIDTH))
def shifted_in_the_model(net, h, target):
    given = target.new_zeros(target.shape)
    given[:, 1:] = target[:, :-1]
    return h.mean(1, keepdim=True) + net.decoder(given).flip(1).cumsum(1).flip(1)  # origin of shifted_in_the_model


def transposed():
    return tuple(each.T.contiguous() for each in text())


@job(lambda: (transposed()[0], transposed()[1]), rnn=partial(nn.LSTM, WIDTH, WIDTH))
@job(transposed, "batch_first_by_mistake", rnn=partial(nn.LSTM, WIDTH, WIDTH, batch_first=True))
def time_first(net, h):
    return net.rnn(h)[0]  # origin of batch_first_by_mistake


@job(text, rnn=partial(nn.LSTM, WIDTH, WIDTH))
def lstm_across_rows(net, h):
    return net.rnn(h)[0]  # origin of lstm_across_rows


@job(unpadded, rnn=partial(nn.GRU, WIDTH, WIDTH))
def gru_across_rows(net, h):
    return net.rnn(h)[0][:, -1]  # origin of gru_across_rows


@job(vectors, rnn=partial(nn.LSTM, WIDTH, WIDTH))
def rows_of_a_rollout(net, h):
    return net.rnn(h[:, None])[0][:, 0]


@job(unpadded, rnn=partial(nn.LSTM, WIDTH, WIDTH))
def rollouts_side_by_side(net, h):
    return net.rnn(h.mean(1).reshape(-1, 2, WIDTH))[0].flatten(0, 1)


@job(unpadded, encoder=encoder)
def attention_across_rows(net, h):
    return net.encoder(h).mean(1)  # origin of attention_across_rows


@job(unpadded, encoder=encoder)
def swapped_by_reshape(net, h):
    h = net.encoder(h.transpose(0, 1))
    return h.reshape(ROWS, LENGTH, WIDTH).mean(1)  # origin of swapped_by_reshape


@job(vectors, hidden=linear, norm=partial(nn.BatchNorm1d, WIDTH))
def batch_norm(net, x):
    return net.norm(net.hidden(x))


@job(vectors, hidden=linear)
def batch_norm_by_hand(net, x):
    h = net.hidden(x)
    return (h - h.mean(0)) / (((h - h.mean(0)) ** 2).mean(0) + 1e-5).sqrt()


@job(vectors, hidden=linear, norm=partial(nn.BatchNorm1d, WIDTH))
def softmax_behind_batch_norm(net, x):
    return net.norm(net.hidden(x)).softmax(0)  # origin of softmax_behind_batch_norm


@job(vectors, hidden=linear)
def mean_of_all(net, x):
    advantage = net.hidden(x)
    baseline = advantage.mean()  # origin of mean_of_all
    return advantage - baseline


@job(vectors, hidden=linear)
def messages(net, x):
    edges = torch.arange(ROWS)
    return torch.zeros_like(x).index_add(0, edges, net.hidden(x)[edges.roll(1)])


@job(vectors, hidden=linear)
def mixup(net, x):
    h = net.hidden(x)
    return (h + h.flip(0)) / 2


@job(vectors, hidden=linear)
def distances_to_all(net, x):
    h = net.hidden(x)
    return h + (h[None] - h[:, None]).abs().sum(0)


@job(sentences, encoder=partial(encoder, batch_first=True))
@job(partial(sentences, left=True), "masked_on_the_left", encoder=partial(encoder, batch_first=True))
def masked(net, h, mask):
    return (net.encoder(h, src_key_padding_mask=~mask) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@job(sentences, encoder=partial(encoder, batch_first=True))
def mask_not_passed(net, h, mask):
    h = torch.cat([torch.ones(ROWS, 1, WIDTH), h], 1)
    return net.encoder(h)[:, 0]  # origin of mask_not_passed


@job(partial(sentences, left=True))
def pooled_over_padding(net, h, mask):
    return h.mean(1)  # origin of pooled_over_padding


@job(sentences, rnn=partial(nn.GRU, WIDTH, WIDTH, batch_first=True))
def last_position(net, h, mask):
    states = net.rnn(h)[0]
    return states[:, -1]  # origin of last_position


@job(sentences, rnn=partial(nn.GRU, WIDTH, WIDTH, batch_first=True))
def packed(net, h, mask):
    return net.rnn(nn.utils.rnn.pack_padded_sequence(h, mask.sum(1), True, enforce_sorted=False))[1][0]


@job(sentences, embed=partial(nn.Embedding, WORDS, WIDTH, padding_idx=0))
def sum_of_zeros(net, h, mask):
    return h.sum(1) / mask.sum(1, keepdim=True)


@job(vectors)
def functional_dropout(net, x):
    return F.dropout(x, 0.5)  # origin of functional_dropout


@job(text)
def dropout_in_attention(net, h):
    return F.scaled_dot_product_attention(h, h, h, None, 0.1, True)  # origin of dropout_in_attention


@job(vectors, hidden=linear)
def sampling(net, x):
    return net.hidden(x) + torch.randn_like(x) + torch.bernoulli(x.sigmoid())


def at_zero():
    layer = linear().requires_grad_(False)
    nn.init.zeros_(layer.weight)
    return layer


@job(text, project=at_zero)
def behind_zeros(net, h):
    return h + net.project(attend(h, triangle(h, 1)))


def without_modules():
    embedding, head = (torch.randn(shape, requires_grad=True) for shape in [(WORDS, WIDTH), (WIDTH, WORDS)])
    optimizer = torch.optim.SGD([embedding, head], lr=1e-2)
    for _ in range(3):
        ids, labels = unpadded()
        scores = (embedding[ids].mean(1) @ head).log_softmax(0)  # origin of without_modules
        optimizer.zero_grad()
        F.nll_loss(scores, labels).backward()
        optimizer.step()


def one_trajectory():
    model = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), linear())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        states = torch.randn(LENGTH + 1, WIDTH)
        optimizer.zero_grad()
        F.mse_loss(model(states[:-1]), states[1:]).backward()
        optimizer.step()


def with_two_heads():
    """The second head reads the whole text, and has as many classes as that has positions."""
    layers = {"embed": nn.Embedding(WORDS, WIDTH), "head": nn.Linear(WIDTH, WORDS), "topic": nn.Linear(WIDTH, LENGTH)}
    model = Net(lambda net, ids: (net.head((h := net.embed(ids))[:, :-1]), net.topic(h.mean(1))), **layers)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        ids, topics = unpadded()
        words, topic = model(ids)
        optimizer.zero_grad()
        (F.cross_entropy(words.mT, ids[:, 1:]) + F.cross_entropy(topic, topics % LENGTH)).backward()
        optimizer.step()


def evaluating(steps, sets_mode):
    model = nn.Sequential(linear(), nn.Dropout(), nn.Linear(WIDTH, WORDS))

    def evaluate(step):
        if step in steps:
            with torch.no_grad():
                model.train(not sets_mode)(vectors()[0])  # origin of left_in_training
            model.train()

    train(model, vectors, evaluate)


JOBS |= {each.__name__: each for each in (without_modules, one_trajectory, with_two_heads)}
JOBS["evaluated_properly"] = partial(evaluating, [0], sets_mode=True)
JOBS["left_in_training"] = partial(evaluating, [0], sets_mode=False)
JOBS["teacher_at_every_step"] = partial(evaluating, [0, 1, 2], sets_mode=False)


def fingerprint():
    model = MODELS[-1]
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    tensors = [*model.state_dict().values(), *gradients, torch.get_rng_state()]
    return [each.tolist() for each in tensors], [each.training for each in model.modules()]


examine_each(JOBS, fingerprint=fingerprint)
