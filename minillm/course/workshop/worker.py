"""The process in which a submission's code runs. isolation.py starts it, and ends it.

They talk through files in the worker's folder, since an answer may print anything.

job.json     the seed, the exercises, and the id of the process that waits
ready        written once everything is imported, so that no exercise is charged for that
NUMBER.json  the status and the reason, for the exercise at that place in the job
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

from minillm.children import parent_has_ended
from minillm.course.checkers.common import tiny_weights
from minillm.course.exercises import Exercise, exercises_of
from minillm.course.lessons import find_lesson
from minillm.course.workshop.folder import Folder, write_whole
from minillm.course.workshop.grading import Verdict, describe, grade

LONGEST_REASON = 2000


def leave_with(parent: int) -> None:
    """A parent that is killed cannot end this process."""
    while not parent_has_ended(parent):
        time.sleep(0.5)
    os._exit(1)


def verdict_on(exercise: Exercise, folder: Folder, seed: int) -> Verdict:
    try:
        return grade(exercise, folder, seed)
    except BaseException as error:  # such as a KeyboardInterrupt that an answer raises
        return Verdict(exercise, "failed", describe(error, ""))


def main() -> None:
    place = Path.cwd()
    job = json.loads((place / "job.json").read_bytes())
    watchdog = threading.Thread(target=leave_with, args=[job["parent"]], daemon=True)
    watchdog.start()
    exercises = [exercises_of(find_lesson(lesson))[index] for lesson, index in job["exercises"]]
    # The first model imports transformers, which takes longer than any exercise does.
    tiny_weights()
    # Standard error has gone to a file so far, which an answer's prints could make huge.
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    own_id = os.getpid()
    write_whole(place / "ready", "")
    for number, exercise in enumerate(exercises):
        _, status, reason = verdict_on(exercise, Folder(place), job["seed"])
        if os.getpid() != own_id:  # the answer forked, and this is the copy
            os._exit(0)
        write_whole(place / f"{number}.json", json.dumps([status, reason[:LONGEST_REASON]]))
    watchdog.join()  # while this process lives, the children that answers left can be found


if __name__ == "__main__":
    main()
