import re

import pytest

import vitpe_interp as vi
from vitpe_interp.studies.source import parse_setting


def test_a_file_becomes_values(tiny):
    study = vi.load_study(tiny)
    assert (study.name, study.seeds) == ("tiny", (0, 1))
    assert study.runs["plain"].cfg.schemes == ()
    assert study.runs["appris é"].cfg.d_model == 16
    assert study.runs["plain"].recipe == vi.Recipe(epochs=2, batch_size=8)
    block = study.measurements["all"]
    assert block.metrics == (vi.Loss(), vi.SSDC(site="ln1_out", layers=(0, 1)))
    assert block.conditions == {"intact": (), "permuted": (vi.PermuteTokens(),)}


def test_a_file_saved_on_windows_is_the_same_study(tiny):
    before = vi.load_study(tiny)
    tiny.write_bytes(b"\xef\xbb\xbf" + tiny.read_bytes().replace(b"\n", b"\r\n"))
    assert vi.load_study(tiny) == before


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused(tiny, encoding):
    tiny.write_bytes(tiny.read_text(encoding="utf-8").encode(encoding))
    with pytest.raises(ValueError, match=r"tiny\.toml is not UTF-8"):
        vi.load_study(tiny)


def test_paths_start_at_the_file_and_overrides_at_the_caller(tiny, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    assert len(vi.load_study("../tiny.toml").data.train()) == 16
    assert vi.load_study(tiny, data="mine").data.source == str(elsewhere / "mine")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds =", "seed =", "tiny.toml: Unknown key 'seed'. Did you mean 'seeds'"),
        ("d_model", "dmodel", "[model]: Unknown key 'dmodel'. Did you mean 'd_model'"),
        ("epochs", "epoch", "[train]: Unknown key 'epoch'. Did you mean 'epochs'"),
        ("source", "sorce", "[data]: Unknown key 'sorce'. Did you mean 'source'"),
        ('"none"', '"rop"', "[runs.plain]: Unknown pos_encoding 'rop'. Did you mean 'rope'"),
        ('"Loss"', '"Los"', "[measure.all]: Unknown metric 'Los'. Did you mean 'Loss'"),
        ('"Loss"', '"train"', "Unknown metric 'train'"),
        ("site =", "sight =", "SSDC: Unknown key 'sight'. Did you mean 'site'"),
        ('"PermuteTokens"', '"Permute"', "Did you mean 'PermuteTokens'"),
        ('"PermuteTokens"', '"ScalePE"', "ScalePE: The key 'alpha' is missing"),
        ('"intact", "permuted"', '"permute"', "Unknown condition 'permute'"),
        ('run = "plain"', 'run = "plane"', "number 1: Unknown run 'plane'. Did you mean 'plain'"),
        ("over =", "ovr =", "Unknown key 'ovr'. Did you mean 'over'"),
        ("below = 0\n", "", "number 2: A claim needs a bound"),
        ("d_mlp = 16", 'causal = "false"', "causal = 'false' has the wrong type"),
        ("d_mlp = 16", "n_classes = 3", "n_classes comes from the data"),
        ("epochs = 2", "seed = 2", "The seed comes from the study's seeds"),
        ("seeds = 2", "seeds = [1, 1]", "distinct"),
        ("seeds = 2", "seeds = 0", "a count above 0"),
        ("seeds = 2", "seeds =\N{NO-BREAK SPACE}2", r"in 'seeds =\xa02'"),
        ("below = 1.0001", "below = 0.5", "No value is > 0.9999 and < 0.5"),
        ("below = 0\n", "below = nan\n", "No value is < nan"),
        ("below = 0\n", 'below = 0\ndata = "cifar"\n', "Did you mean 'cifar10'"),
        ("seeds = 2", "seeds = ", "is not valid TOML: Invalid value (at line 3"),
    ],
)
def test_a_mistake_is_named_where_it_stands(tiny, old, new, message):
    tiny.write_text(tiny.read_text(encoding="utf-8").replace(old, new, 1), encoding="utf-8")
    with pytest.raises(ValueError, match=re.escape(message)):
        vi.load_study(tiny)


def test_overrides(tiny):
    settings = {"train": {"batch_size": 4}, "runs": {"plain": {"train": {"epochs": 9}}}}
    study = vi.load_study(tiny, seeds=[7], epochs=3, runs=["plain"], limit=5, settings=settings)
    assert (study.seeds, list(study.runs), len(study.data.test())) == ((7,), ["plain"], 5)
    assert study.runs["plain"].recipe == vi.Recipe(epochs=3, batch_size=4)
    with pytest.raises(ValueError, match="Did you mean 'plain'"):
        vi.load_study(tiny, runs=["plane"])


def test_a_setting_is_toml_or_a_bare_word():
    assert parse_setting("train.batch_size=256") == {"train": {"batch_size": 256}}
    assert parse_setting("seeds=[1, 2]") == {"seeds": [1, 2]}
    assert parse_setting(r"data.source=C:\new data") == {"data": {"source": r"C:\new data"}}
    with pytest.raises(ValueError, match="Cannot read the setting"):
        parse_setting("train.epochs")


def test_unknown_sources():
    with pytest.raises(ValueError, match="Did you mean 'geometry'"):
        vi.load_study("geomtry")
    with pytest.raises(FileNotFoundError, match=r"mine\.toml"):
        vi.load_study("mine.toml")
