_target_: lit_prefetch.samplers.RowGroups
groups_at_once: 4
