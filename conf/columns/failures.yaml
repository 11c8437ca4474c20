# A record of faults. A time may add its unit: `Repair time (h)`.
node: [node_id, node_name, host, host_name, server, server_id, machine, machine_id, ip,
  节点, 节点名, 节点名称, 节点编号, 节点id, 故障节点, 主机, 主机名, 服务器, 机器]
start: [start_time, started, started_at, start_date, start_day, fault_start,
  failure_start, failed, failed_at, failure_time, fault_time, down_at, begin, opened,
  event_time, timestamp, datetime, date, time, day, 开始时间, 故障开始时间, 故障发生时间, 故障时间, 发生时间,
  故障开始, 开始, 开始日期, 故障日期, 日期, 时间]
end: [end_time, ended, ended_at, end_date, end_day, fault_end, failure_end, repaired,
  repaired_at, recovered, recovered_at, recovery_time, resolved, resolved_at, restored,
  up_at, closed, 结束时间, 故障结束时间, 故障恢复时间, 恢复时间, 修复时间, 故障结束, 结束, 结束日期, 恢复日期, 修复日期]
duration: [repair, repair_time, downtime, 时长, 持续时间, 故障时长, 修复时长, 维修时长]
event: [event_type, 事件, 事件类型]
