"""Carries functions, values and exceptions between the driver and its workers.

The aim is that a function does on a worker what it would have done on the driver. So more travels than its pickle:
the driver's working directory, import path, environment variables and the code of the user's own modules go with it.

On the driver, `packing.serialize_function` makes a `SerializedFunction`:

1. snapshot.py takes the `DriverEnvironment`, and puts it in Ray's object store if it has changed.
2. pickling.py pickles the function and what it captures. A function or class that a worker could not import, such
   as one from the main script, is pickled by value.
3. packing.py puts large buffers in the object store, once each, and computes a digest that identifies the result.

Ray carries that to a worker, which opens it:

4. functions.py applies the driver's environment to the worker's process, and log_settings.py its logging.
5. modules.py makes imports give the user's modules as the driver has them, even if their files have since changed.
6. loaded.py unpickles it, and keeps it from call to call. namespaces.py rebuilds what was pickled by value, and
   per_process.py builds each `per_process` object that this process does not have yet.

An Executor's items and results are pickled in the same way. Those of a sum use the channel: values.py packs them, by
the table in kinds.py. Exceptions come back through exceptions.py. identity.py recognizes a function from one call to
the next.

Start with `serialize_function` in packing.py, and then read functions.py.

An Executor's processes start without NumPy. Only packing.py, values.py and kinds.py, which they do not use, may
import it.
"""
