"""What an experiment's evaluations show: the scores, each model against its parent and base, and the gates."""

from dataclasses import dataclass
from typing import Any

from fairl_steps.core.files import read_json
from fairl_steps.core.settings.experiments import Gate
from fairl_steps.core.specs import ReportSpec
from fairl_steps.lib.scores import wording
from fairl_steps.lib.scores.paired import LEVEL, compare, holm
from fairl_steps.lib.scores.wording import Finding


@dataclass
class Result:
    """One model's evaluation."""

    id: str
    summary: dict[str, Any]
    scores: list[float] | None
    answers: list[str]
    basis: str | None
    own_scores: list[float] | None

    @property
    def value(self) -> float:
        return float(self.summary[self.summary["metric"]])

    @property
    def merit(self) -> float:
        return self.value if self.summary["higher_is_better"] else -self.value


class Findings:
    def __init__(self, spec: ReportSpec) -> None:
        self.spec = spec
        # By task and model. A snapshot is only a point of a curve, and a `best` is listed as the stage that it names.
        self.results: dict[str, dict[str, Result]] = {}
        self.snapshots: dict[str, dict[str, Result]] = {}
        for link, artifact in spec.links.items():
            if link.startswith("evaluation/") and (spec.store / artifact / "scores.json").exists():
                (_, task, model), folder = link.split("/"), spec.store / artifact
                result = Result(artifact, read_json(folder / "summary.json"), **read_json(folder / "scores.json"))
                is_snapshot = model in spec.notes and spec.notes[model].snapshot_of
                (self.snapshots if is_snapshot else self.results).setdefault(task, {})[self.proper(model)] = result
        self.comparisons = [found for task in self.results for found in self._comparisons(task)]
        self._judge()
        self.by_role = {(c["task"], c["model"], role): c for c in self.comparisons for role in c["roles"]}
        self.gates = [
            verdict
            for task, gate in spec.gates.items()
            for model in dict.fromkeys(map(self.proper, gate.models or []))
            for verdict in self._gate(task, gate, model)
        ]

    def proper(self, model: str) -> str:
        return (self.spec.notes[model].alias_of if model in self.spec.notes else None) or model

    def ranked(self, task: str) -> list[str]:
        """The best first, and equals in the order of the config."""
        return sorted(self.results[task], key=lambda model: -self.results[task][model].merit)

    def _comparisons(self, task: str) -> list[Finding]:
        results, ranked, found = self.results[task], self.ranked(task), []
        for model, result in results.items():
            parent = self.spec.notes[model].parent if model in self.spec.notes else None
            rivals = {"parent": parent and self.proper(parent), "base": "base"}
            rivals["runner-up"] = ranked[1] if model == ranked[0] and ranked[1:] else None
            for name in dict.fromkeys(name for name in rivals.values() if name in results and name != model):
                other, roles = results[str(name)], [role for role, rival in rivals.items() if rival == name]
                named = {"task": task, "metric": result.summary["metric"], "model": model, "against": name}
                paired = result.scores and other.scores and result.basis == other.basis
                measured = compare(result.scores or [], other.scores or []) if paired else {}
                if paired and result.own_scores and other.own_scores:
                    counted = compare(result.own_scores, other.own_scores)
                    measured |= {side: counted[side] for side in ("up", "down")}
                found.append(named | {"roles": roles} | measured)
        return found

    def _judge(self) -> None:
        tested = [comparison for comparison in self.comparisons if "p" in comparison]
        for comparison in self.comparisons:
            comparison["verdict"] = "not comparable"
        # Where no question's score differs the test cannot pass, so it does not count against the others.
        counted = [number for number, comparison in enumerate(tested) if comparison["up"] + comparison["down"]]
        corrections = dict(zip(counted, holm([tested[number]["p"] for number in counted]), strict=True))
        for number, comparison in enumerate(tested):
            corrected = corrections.get(number, 1.0)
            higher = self.results[comparison["task"]][comparison["model"]].summary["higher_is_better"]
            up, down, n = comparison.pop("up"), comparison.pop("down"), comparison["n"]
            wins, losses = (up, down) if higher else (down, up)
            direction = "better" if (comparison["difference"] > 0) == higher else "worse"
            comparison |= {"corrected_p": corrected, "wins": wins, "losses": losses}
            comparison["win_rate"] = (wins + (n - wins - losses) / 2) / n
            comparison["verdict"] = direction if corrected < LEVEL else "within noise"

    def _gate(self, task: str, gate: Gate, model: str) -> list[Finding]:
        result, checks = self.results[task][model], []
        metric, sign = result.summary["metric"], 1 if result.summary["higher_is_better"] else -1
        if gate.threshold is not None:
            scores = f"scores {wording.score(result.value, metric)}"
            limit = f"the threshold is {wording.score(gate.threshold, metric)}"
            checks.append((result.merit >= sign * gate.threshold - 1e-12, f"{scores}, and {limit}."))
        if gate.max_drop is not None and (comparison := self.by_role.get((task, model, gate.against))):
            other = self.results[task][comparison["against"]]
            if result.basis != other.basis:
                checks.append((False, f"cannot be compared with {comparison['against']}, which reads other tokens."))
            else:
                change = wording.difference(comparison) or wording.amount(result.value - other.value, metric, True)
                noise = ", which is within noise" if comparison["verdict"] == "within noise" else ""
                limit = f"It may be worse by at most {wording.amount(gate.max_drop, metric)}."
                message = f"differs from {comparison['against']} by {change}{noise}. {limit}"
                checks.append((other.merit - result.merit <= gate.max_drop + 1e-12, message))
        return [
            {"task": task, "model": model, "passed": passed}
            | {"message": f"The gate on {task} {'holds' if passed else 'fails'}: {model} {message}"}
            for passed, message in checks
        ]

    def scores(self) -> list[Finding]:
        return [
            {"task": task, "model": model, "metric": result.summary["metric"], "score": result.value}
            | {name: result.summary[name] for name in ("interval", "n")}
            for task, results in self.results.items()
            for model, result in results.items()
        ]
