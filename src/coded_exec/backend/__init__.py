"""The only package that imports Ray. It keeps Ray's quirks, and our ways around them, in one place.

    session.py         joins a running Ray or starts one, for as long as any Cluster or Executor is open
    private_ray.py     starts a Ray that keeps to this machine, and ends it
    reaper.py          ends that Ray if the driver is killed
    output.py          carries what that Ray's actors print to the driver's terminal
    process_state.py   restores the signal handlers and environment variables that starting Ray changes
    nodes.py           lists the nodes, checks that workers fit, and chooses a node for each actor
    objects.py         puts data in the object store of the node that needs it, and runs tasks that make such data
    worker_setup.py    limits the threads of a process that Ray has started for us, and fixes its hash seed
    ray_errors.py      finds the cause in Ray's long errors
    primitives.py      has the few Ray functions and types that other packages use as they are

Start with session.py. Workers import some of these files, so none of them may import NumPy.
"""
