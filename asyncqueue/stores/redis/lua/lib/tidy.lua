-- What time has made due, a batch at a time. It runs before each claim, so nobody needs to lead.

--#include settle

local TIDY_BATCH = '500'

local function due(key)
  return redis.call('ZRANGEBYSCORE', key, '-inf', NOW, 'LIMIT', '0', TIDY_BATCH)
end

local function take_over_expired_locks(lock_expired)
  local entries = due(K.active)
  if not entries[1] then return {} end
  local ids, lanes = {}, {}
  for i, entry in ipairs(entries) do
    local _, lane, _, id_start = struct.unpack('sss', entry)
    ids[i], lanes[i] = string.sub(entry, id_start), lane
    free_slot(lane)
  end
  bulk('ZREM', K.active, entries)
  local jobs = load_indexed(ids, lanes, ACTIVE)
  for _, job in ipairs(jobs) do
    job.holder, job.ready_at, job.order = '', NOW, tonumber(job.position, 16) or 0
    add_error(job, lock_expired)
  end
  table.sort(jobs, function(a, b) return a.order < b.order end)
  line_up(jobs, true)
  return ids
end

local function promote_due_jobs()
  local entries = due(K.scheduled)
  if not entries[1] then return {} end
  local ids, positions = {}, {}
  for i, entry in ipairs(entries) do
    positions[i], ids[i] = string.sub(entry, 1, 12), string.sub(entry, 13)
  end
  bulk('ZREM', K.scheduled, entries)
  line_up(load_indexed(ids, {}, SCHEDULED, positions))
  return ids
end

local function reopen_groups()
  for _, group in ipairs(due(K.throttled)) do
    redis.call('ZREM', K.throttled, group)
    unpark(group)
  end
  if not rescan then return end
  -- The limits changed, so every parked group gets another look.
  local page = redis.call('HSCAN', K.parked, rescan, 'COUNT', '200')
  for i = 1, #page[2], 2 do
    unpark(page[2][i])
  end
  rescan = page[1] ~= '0' and page[1]
  if rescan then
    redis.call('HSET', K.meta, 'rescan', rescan)
  else
    redis.call('HDEL', K.meta, 'rescan')
  end
end
