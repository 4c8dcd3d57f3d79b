from treetrace.core.hookspecs import hookimpl


@hookimpl
def treetrace_model(target):
    return None
