"""The drafters. Each is a `Drafter` that states its `kind`, in any file here, or else a module with `look_up`."""
