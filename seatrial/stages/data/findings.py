"""What a run reports of its prepared data, whether that is new or from the store."""

import shutil
from pathlib import Path

from seatrial.core.files import write_atomically
from seatrial.core.results import Findings
from seatrial.core.tokens import TokenIndex
from seatrial.core.updates import Notice, Sink
from seatrial.stages.data.account import ACCOUNT_FILE, Account
from seatrial.stages.data.screening import refuse_unreadable
from seatrial.stages.data.spec import DataSpec


def announce(account: Account, spec: DataSpec, sink: Sink) -> None:
    """With `data.strict`, what could not be read is refused instead."""
    if account.first_unreadable:
        if spec.strict:
            raise refuse_unreadable(*account.first_unreadable.split(": ", 1))
        count = account.dropped["unreadable"]
        sink(Notice(f"{count} documents could not be read, such as {account.first_unreadable}."))
    if found := len(account.questions_found):
        why = (
            "the demo's exam tests recall" if spec.source == "demo" else "data.decontaminate=false"
        )
        fate = "dropped" if account.dropped["contaminated"] else f"kept, since {why}"
        sink(
            Notice(
                f"{found:,} of the exam's {account.exam_questions:,} questions are in "
                f"{account.contaminated:,} documents, which were {fate}."
            )
        )


def findings_of(
    spec: DataSpec, folder: Path, index: TokenIndex, account: Account, reused: bool, out: Path
) -> Findings:
    write_atomically(out / ACCOUNT_FILE, account.model_dump_json(indent=1))
    measured: dict[str, float] = {
        "data/tokens": index.count("train") + index.count("val"),
        "data/train_tokens": index.count("train"),
        "data/val_tokens": index.count("val"),
        "data/vocab": index.vocab,
        "data/reused": int(reused),
    }
    files = {"data/account": out / ACCOUNT_FILE, "data/tokens": folder / "tokens"}
    environment = {"corpus": spec.source, "data_hash": account.tokens_hash}
    if account.tokenizer_hash:
        measured["data/docs_in"] = sum(domain.docs_in for domain in account.domains)
        measured["data/docs_kept"] = sum(domain.kept for domain in account.domains)
        measured |= {f"data/dropped/{why}": count for why, count in account.dropped.items()}
        measured |= {f"data/edits/{what}": count for what, count in account.edits.items()}
        files |= {f"data/{name}": folder / name for name in ("clean", "dropped")}
        # A copy, so that a run's folder can give another cluster its recipe.
        files["data/tokenizer"] = out / "tokenizer"
        shutil.copytree(folder / "tokenizer", out / "tokenizer", dirs_exist_ok=True)
        environment["tokenizer_hash"] = account.tokenizer_hash
    if account.exam_questions:
        measured["data/exam_overlap"] = len(account.questions_found) / account.exam_questions
        measured["data/contaminated_docs"] = account.contaminated
    return Findings(measured=measured, files=files, environment=environment)
