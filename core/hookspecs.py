import pluggy
hookimpl = pluggy.HookimplMarker("treetrace")
