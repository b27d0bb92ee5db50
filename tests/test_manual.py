"""What the manual, ``help()`` and ``--help`` tell a user."""

import inspect
import pydoc
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from helpers import ENVIRONMENT, ROOT
from rl_zoo3 import ALGOS

import sb3_dqv
from sb3_dqv import cli, policies
from sb3_dqv.algorithms import ALGORITHMS, ValueAlgorithm
from sb3_dqv.study.spec import read_study

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIALS = ("first-agent.md", "own-environment.md")  # their commands run too
STEPS = 200
SHORTER = {
    r"n_timesteps: \d+": f"n_timesteps: {STEPS}",
    r"evaluation: .*": "",
    r"seeds: \d+": "seeds: 1\nevaluation: {every: 1e6, final_episodes: 2, value_bias: false}",
    r"(-m rl_zoo3\.(train|enjoy) (\\\n|.)*)": rf"\1 -n {STEPS}",
    r"--n-trials \d+": "--n-trials 1",
    r"(eval.episodes[ =]|n_episodes=)\d+": r"\g<1>1",
    r"max_frames=[\d_]+": "max_frames=200",
}
PUBLIC = [
    *(getattr(sb3_dqv, name) for name in (*sb3_dqv.__all__, "from_preset")),
    *(policies.MlpPolicy, policies.CnnPolicy, policies.MultiInputPolicy),
]


def blocks(page):
    return re.findall(r"^```(python|sh|yaml)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def capped(method):
    return lambda self, n_steps, *args, **kwargs: method(self, min(n_steps, STEPS), *args, **kwargs)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.stem)
def test_a_pages_examples_run_in_their_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("learn", "learn_offline"):
        monkeypatch.setattr(ValueAlgorithm, name, capped(getattr(ValueAlgorithm, name)))
    environment = ENVIRONMENT | {"PATH": f"{Path(sys.executable).parent}:{ENVIRONMENT['PATH']}"}
    names = {"__name__": "example"}
    with mock.patch.dict(ALGORITHMS), mock.patch.dict(ALGOS):  # a page may register an algorithm
        for language, code in blocks(page):
            for long, short in SHORTER.items():
                code = re.sub(long, short, code)
            if file := re.match(r"# (\w+\.\w+)\n", code):
                (tmp_path / file[1]).write_text(code)
                assert language != "yaml" or read_study(tmp_path / file[1]).runs
                if file[1] == "train.py":
                    subprocess.run([sys.executable, file[1], "--algo", "dqv", "-n", "10"], env=environment, check=True)
            elif language == "python":
                exec(code, names)
            elif language == "sh" and page.name in TUTORIALS:
                subprocess.run(["bash", "-e", "-c", code], env=environment, check=True)


@pytest.mark.parametrize(
    "public", [each for each in PUBLIC if not each.__name__.endswith("Error")], ids=lambda each: each.__name__
)
def test_help_explains_every_argument(public):
    explained = set(re.findall(r":param (\w+):", pydoc.render_doc(public, renderer=pydoc.plaintext)))
    assert set(inspect.signature(public).parameters) <= explained


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"\.\. auto\w+:: [\w.]+\.(\w+)", (ROOT / "docs/api.md").read_text())
    assert {public.__name__ for public in PUBLIC} <= set(listed)


@pytest.mark.parametrize("command", ["evaluate", "study", "report", "best", "export"])
def test_each_commands_help_has_examples_that_it_accepts(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    examples = re.findall(rf"^  sb3-dqv ({command} [^>\n]*)", capsys.readouterr().out, re.MULTILINE)
    assert examples and all(cli._parser().parse_args(example.split()).run for example in examples)


def test_the_readme_is_short_and_its_links_lead_somewhere():
    text = (ROOT / "README.md").read_text()
    assert len(text.split()) <= 800
    paths = re.findall(r'(?:\]\(|src=")(?!http)([^)#"]+)', text)
    assert paths and not [path for path in paths if not (ROOT / path).exists()]


def test_the_citation_credits_both_sources():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text())
    assert [source["authors"][0]["family-names"] for source in citation["references"]] == ["Sabatelli", "Rajamanickam"]
