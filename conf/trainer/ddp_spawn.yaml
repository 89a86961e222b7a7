defaults:
  - default
  - _self_

strategy: ddp_spawn
devices: 2
