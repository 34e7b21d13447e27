"""The joint allocation over the cells of a layout, which `coordinated` and `learned` share.

A policy first sees a preview of every cell's occasion. There it gives each flow a value per bit, and each link its
spectral efficiencies, which become one request for each link. One plan then assigns the RBGs of all cells: a link joins
an RBG only if the value of the bits that it gains exceeds that of the bits that the links already there lose. Each cell
finally makes its planned grants, with the MCS for the planned interference.

| Module       | Its job                                         |
|--------------|-------------------------------------------------|
| `requests`   | converts a preview into requests                |
| `planner`    | assigns the RBGs                                |
| `execution`  | prepares a cell's planned grants for its policy |
| `plan`       | declares the records                            |
| `parameters` | has the optimised constants                     |
"""
