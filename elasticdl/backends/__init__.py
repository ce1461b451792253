"""Back ends: where a job's processes run. `local` uses this machine, and `kubernetes` uses pods.

To add one, make a folder here that implements three interfaces:

- `Backend` (backend.py): what a command asks before there is a job, such as where its paths lead.
- `Job` (job.py): how a command starts, watches and stops one job.
- `Launcher` (launcher.py): how the job's master starts and stops the other processes. Whatever
  starts the master passes it to `main` in master/__main__.py. That entry point goes in master/, as
  in_pod.py does, since this package may not import the master.

Then:

1. List it in registry.py and in job/backend_traits.py.
2. Declare its flags in options/backends.py, as a group that `BackendOptions` inherits (and
   `ResumeOptions`, if they may change), and name it in the help of `--backend`. Override
   `is_implied` if those flags choose it, and `refuse_own_options` to refuse them elsewhere.
3. Give it options in tests/backends/test_backend.py, and a row in tests/test_import_order.py.

An `Instance` that has a `pod` gets longer to start and to answer (master/core/suspicion.py).
"""
