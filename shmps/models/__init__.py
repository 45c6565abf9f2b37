"""The built-in models, which are clients of the public worker API.

    settings    what the user may say            training    from files to a run, in the launcher
    plan        what is chosen from the data     loop        what each worker does
    schedule    each epoch's rate, and the end   model       what the loop needs from a model
    objective   labels, losses and predictions   prediction  from a run and files to numbers

Nothing is imported here, so that the command line can read the settings without loading NumPy.
"""
