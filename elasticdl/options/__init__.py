"""Every option, declared once as a key of a TypedDict. That makes its flag and its Python keyword.

To add a flag:

1. Add a key with a `Flag` to a group in job.py, or in backends.py if it belongs to a back end.
   client/options/commands.py says which groups each command takes.
2. If the job's processes need the value, store it in a field of the same name. That changes a
   stored format, so also append a step to `JobSpec.UPGRADES`: `with_defaults`, if the default
   suits older jobs.
   - Of `Settings` (job/spec.py) if it changes the trained model, and otherwise of `JobSpec`. Both
     are filled in by name. If the engine needs it, add it to `ModelSettings` (engine/settings.py),
     and fill it in `model_settings` (worker/context.py).
   - Of `DataOptions` (data/options.py) if it changes how data is read. Add it to `from_flags`,
     and pass it in client/submit/building.py. `Discovery` and `SegmentData` store these options
     too, so each needs such a step as well.
3. Run `make docs`.

An option that was not given is absent from the dict. Defaults are in the spec: a `Flag`'s default
is only the text that the help shows.
"""
