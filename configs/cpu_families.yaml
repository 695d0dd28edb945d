# How fast each CPU family reads memory, in GB/s.
#
# Measured figures are rounded from Spare Cores' lmbench runs on cloud machines
# (github.com/SpareCores/sc-inspector-data at 804d3c7), and this table is under their licence,
# CC BY-SA 4.0 (creativecommons.org/licenses/by-sa/4.0). Rows marked "assumed" are not measured.
#
#   signature, models  what /proc/cpuinfo says: maker and family, then model or part numbers
#   core_gb_s          one core alone
#   link_gb_s          a CCD's link to memory, which l3s_per_link L3s and link_cores cores share
#   socket_gb_s        a socket with every memory channel filled
#
# The first row that matches is used.
format: 1

families:
  # Assumed: Rome's cores and channels, with no link between a die and its own memory.
  - {name: zen1, signature: AuthenticAMD 23, models: 0-47, core_gb_s: 18, socket_gb_s: 110}
  - {name: zen2, signature: AuthenticAMD 23, core_gb_s: 25, link_gb_s: 38, l3s_per_link: 2,
     socket_gb_s: 122}
  - {name: zen3, signature: AuthenticAMD 25, models: "0-15,32-95", core_gb_s: 32, link_gb_s: 40,
     socket_gb_s: 139}
  # Assumed: Genoa's figures, with two L3s on a CCD.
  - {name: zen4c, signature: AuthenticAMD 25, models: 160-175, core_gb_s: 35, link_gb_s: 40,
     l3s_per_link: 2, link_cores: 16, socket_gb_s: 355}
  - {name: zen4, signature: AuthenticAMD 25, core_gb_s: 35, link_gb_s: 40, socket_gb_s: 355}
  # Assumed: Turin's figures, with sixteen cores on a CCD.
  - {name: zen5c, signature: AuthenticAMD 26, models: 16-31, core_gb_s: 46, link_gb_s: 55,
     link_cores: 16, socket_gb_s: 530}
  - {name: zen5, signature: AuthenticAMD 26, core_gb_s: 46, link_gb_s: 55, socket_gb_s: 530}

  # Some hypervisors present Ice Lake as model 134.
  - {name: icelake, signature: GenuineIntel 6, models: "106,108,134", core_gb_s: 15,
     socket_gb_s: 171}
  - {name: sapphirerapids, signature: GenuineIntel 6, models: 143, core_gb_s: 13, socket_gb_s: 235}
  - {name: emeraldrapids, signature: GenuineIntel 6, models: 207, core_gb_s: 16, socket_gb_s: 294}
  - {name: graniterapids, signature: GenuineIntel 6, models: 173-174, core_gb_s: 22,
     socket_gb_s: 597}

  # Parts 0xd40 and 0xd4f, measured on Graviton 3 and 4.
  - {name: neoverse-v1, signature: Arm 0x41, models: 3392, core_gb_s: 30, socket_gb_s: 259}
  - {name: neoverse-v2, signature: Arm 0x41, models: 3407, core_gb_s: 31, socket_gb_s: 490}

  # Assumed.
  - {name: generic, core_gb_s: 12, socket_gb_s: 80}

# Assumed for every family.
common:
  remote_share: 0.35        # what a socket can read from the others, as a share of socket_gb_s
  slow_core_share: 0.5      # an efficiency core's arithmetic, as a share of a fast core's
  barrier_s: 1.0e-6         # for each doubling of the threads, under one L3
  cross_l3_barrier_s: 2.0e-6
  cross_socket_barrier_s: 4.0e-6
