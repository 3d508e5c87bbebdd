"""A teacher of your own: it always takes the same action."""

from watchlearn_server.extend import add_teacher


def record_stubborn(teacher, context):
    return context.record(lambda observation: teacher.options["action"], teacher.steps)


add_teacher("lab/stubborn", record_stubborn)
