"""The built-in models, which are clients of the public worker API.

    settings    what the user may say            training    from files to a run, in the launcher
    plan        what is chosen from the data     lineage     what a run takes over with --from
    schedule    each epoch's rate, and the end   loop        what each worker does
    objective   labels, losses and predictions   prediction  from a run and files to numbers
    model       the parts below, on tables       divergence  when to give up

    linear      every model's first part         networks    what fm, deepfm and mlp add, from pairs, pooling and layers

Nothing is imported here, so that the command line can read the settings without loading NumPy.
"""
