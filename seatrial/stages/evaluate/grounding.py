"""An exam whose questions begin with what a knowledge graph says about them."""

from collections.abc import Sequence

from seatrial.core.exam import Question, Subject
from seatrial.core.prefixes import common_length
from seatrial.core.tasks import Item, Task
from seatrial.stages.evaluate.graph import Graph, read_triples
from seatrial.stages.evaluate.spec import EvalSpec


def grounded(exam: list[Subject] | Task, spec: EvalSpec) -> tuple[list[Subject] | Task, int]:
    """With the number of questions for which it found a path. Examples are left as they are."""
    assert spec.graph is not None
    graph, found = Graph(read_triples(spec.graph)), list[bool]()

    def known(text: str, options: Sequence[str]) -> str:
        paths = graph.paths(text, options, spec.graph_paths, spec.graph_hops)
        found.append(bool(paths))
        lines = ("; ".join(f"({', '.join(triple)})" for triple in path) + "\n" for path in paths)
        return ("Facts:\n" if spec.name == "mmlu" else "已知：\n") * bool(paths) + "".join(lines)

    def question(one: Question) -> Question:
        return one.model_copy(update={"text": known(one.text, one.options) + one.text})

    def item(one: Item) -> Item:
        texts = list(one.texts.values())
        shared = texts[0][: common_length(*texts)]
        facts = known(shared, [text.removeprefix(shared) for text in texts])
        return one.model_copy(update={"texts": {k: facts + v for k, v in one.texts.items()}})

    if isinstance(exam, Task):
        return exam.model_copy(update={"items": [*map(item, exam.items)]}), sum(found)
    subjects = [
        one.model_copy(update={"questions": [*map(question, one.questions)]}) for one in exam
    ]
    return subjects, sum(found)
