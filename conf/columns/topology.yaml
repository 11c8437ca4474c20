# A table for `screen.topology`.
host: [hosts, hostname, node, nodes, 主机, 主机名, 节点, node_name, node_list, server, 主机名称, 节点名,
  节点名称, 服务器, 服务器名称]
rack: [switch, leaf, 机架, 机柜, 交换机, rack_name, rack_id, cabinet, leaf_switch, switch_name, tor,
  机架号, 机柜号, 机柜编号, 所在机柜, 接入交换机]
