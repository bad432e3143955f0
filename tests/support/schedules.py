"""Choosers that take schedules which the tuner might."""


def at_random(random, most_steps=4):
    """A walk of a few steps from the default, each to one of the candidates offered there."""

    def chooser(choice):
        schedule = choice.default
        for _ in range(random.randint(1, most_steps)):
            schedule = random.choice(list(choice.candidates(schedule)) or [schedule])
        return schedule

    return chooser
