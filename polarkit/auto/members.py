"""Training the members in turn, for as long as the time lasts."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic

from polarkit import deadline
from polarkit.auto.costs import cost_of, gpu_memory
from polarkit.auto.lineup import FIRST, Choice, further_members
from polarkit.data.corpus import Corpus
from polarkit.distributed import log_main
from polarkit.ensembling.members import MEMBERS_FOLDER
from polarkit.errors import UserError
from polarkit.reports.progress import duration
from polarkit.settings.config import TrainConfig
from polarkit.storage.output_folder import OutputFolder
from polarkit.training.plan import TrainingPlan
from polarkit.training.workspace import Workspace

# train.py's function that trains a planned run in its folder, or continues it there.
FinishRun = Callable[[TrainingPlan, Workspace], None]
# Kept for a member's reports and for the ensemble: these seconds, and this many more for each label of each row.
CLOSING_SECONDS, CLOSING_SECONDS_A_CELL = 5.0, 1e-4


class MemberTrainer:
    """Fills a draft's folder of members. Those that an earlier attempt finished cost no time."""

    def __init__(
        self, config: TrainConfig, corpus: Corpus, out: OutputFolder, finish_run: FinishRun, end: float
    ) -> None:
        """`end` is on the clock of `time.monotonic`."""
        self.config, self.corpus, self.out, self.finish_run = config, corpus, out, finish_run
        rows = len(corpus.train) + len(corpus.validation) + len(corpus.test)
        self.end = end - CLOSING_SECONDS - CLOSING_SECONDS_A_CELL * rows * len(corpus.task.labels)
        self.folder = out.draft / MEMBERS_FOLDER
        self.notes: list[str] = []
        self.first = TrainingPlan(FIRST.config(config, config.folds), corpus, is_member=True)
        self.lineup = list(further_members(config.backbone, self.first.folds[0].train.langs, gpu_memory()))
        self._plans: dict[Choice, TrainingPlan] = {}

    def plan(self, choice: Choice) -> TrainingPlan:
        if choice not in self._plans:
            # Where a few large groups allow fewer folds than usual, every member takes those.
            config = choice.config(self.config, len(self.first.folds[0].inner))
            self._plans[choice] = TrainingPlan(config, self.corpus, is_member=True)
        return self._plans[choice]

    def train_all(self) -> list[Path]:
        if not self._workspace(FIRST).record.exists():
            log_main(f"\nMember {FIRST.name}:")
            self.finish_run(self.first, self._workspace(FIRST))
        # Anything in there makes the output folder one to continue.
        (self.out.progress / "begun").mkdir(parents=True, exist_ok=True)

        trained: list[Choice | None] = [FIRST]
        for choices in self.lineup:
            try:
                trained.append(self._train_one_of(choices))
            except UserError as error:
                # A lack of memory or a failed download must not cost a result that is sound without this member.
                if choices[0].is_essential:
                    raise
                self._note(f"Left out {' and '.join(choice.name for choice in choices)}, after a fault.", f" {error}")
        kept = [self.folder / choice.name for choice in trained if choice]
        for unfinished in set(self.folder.iterdir()).difference(kept):
            shutil.rmtree(unfinished)
        return kept

    def _train_one_of(self, choices: Sequence[Choice]) -> Choice | None:
        finished = (choice for choice in choices if self._workspace(choice).record.exists())
        return next(finished, None) or next(filter(self._train_in_time, choices), None)

    def _train_in_time(self, choice: Choice) -> bool:
        plan = self.plan(choice)
        cost, workspace = cost_of(plan), self._workspace(choice)
        # One that was begun needs less than its whole cost, so it is given the chance.
        if sum(cost) > self.end - monotonic() and not workspace.work.exists():
            self._leave_out(choice, f"it would take about {duration(sum(cost))} more")
            return False
        log_main(f"\nMember {choice.name}, in about {duration(sum(cost))}:")
        self._download(plan)
        try:
            with deadline.within(self.end - monotonic() - cost.finishing):
                self.finish_run(plan, workspace)
        except deadline.OutOfTime:
            self._leave_out(choice, "it was slower than expected")
            return False
        return True

    def _download(self, plan: TrainingPlan) -> None:
        """The clock stands still meanwhile, so that a slow connection does not decide which members there are."""
        start = monotonic()
        for backbone in plan.backbones:
            if backbone.hub_id:
                backbone.body()
        self.end += monotonic() - start

    def _leave_out(self, choice: Choice, reason: str) -> None:
        self._note(f"Left out {choice.name} to keep --time_limit: {reason}.")

    def _note(self, note: str, detail: str = "") -> None:
        """Notes are stored and pushed. The detail may name a local path, so it is only shown."""
        self.notes.append(note)
        log_main(note + detail)

    def _workspace(self, choice: Choice) -> Workspace:
        return Workspace(self.folder / choice.name)
