"""Lending the KV cache's memory to a trainer, and taking it back."""

from minillm.engine.engine import Engine
from minillm.runner.runner import Runner
from minillm.training.device import release_unused_memory, wait_for_device


def sleep(engine: Engine[Runner]) -> None:
    if not engine.is_asleep:
        engine.while_idle("sleep", lambda: give_memory_back(engine))


def wake_up(engine: Engine[Runner]) -> None:
    def take_memory() -> None:
        if not engine.is_asleep:
            return  # another thread was quicker
        release_unused_memory(engine.runner)
        try:
            with engine.runner.on_device():
                engine.runner.wake_up()
                if engine.drafter:
                    engine.drafter.wake_up()
        except BaseException as error:
            give_memory_back(engine)
            error.add_note("The LLM is still asleep. Free some memory, and call wake_up again.")
            raise
        engine.is_asleep = False

    if engine.is_asleep:
        engine.while_idle("wake_up", take_memory)


def give_memory_back(engine: Engine[Runner]) -> None:
    engine.is_asleep = True
    with engine.runner.on_device():
        wait_for_device(engine.runner)  # a step that ran ahead may still be using the memory
        engine.runner.sleep()
        if engine.drafter:
            engine.drafter.sleep()
    release_unused_memory(engine.runner)
