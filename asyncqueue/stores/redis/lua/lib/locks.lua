-- Locks, and the group slots that they stand for. A slot is taken and freed in the same step as
-- its lock, so a crashed worker's slots return when its locks expire.
--
--   K.active   started_at NUL lane NUL kind NUL id, scored by the lock's expiry
--   K.running  group -> how many of its jobs are active, riders aside
--   K.riders   group, or ALL_GROUPS -> how many riders are active
--
-- An entry says all that freeing its slot takes, in case the job's record is lost. Its kind is
-- padded past 64 bytes, so that Redis keeps the set as a skip list. It would otherwise keep up to
-- 128 entries in a flat one, and searching that is slow.

Locks.ORDINARY = '                                        '
local RIDER = 'rider                                   '
local ALL_GROUPS = '\0'

local function kind_of(job)
  if USES.riders and job.marks ~= '' and Mark.has(job, Mark.RIDER) then return RIDER end
  return Locks.ORDINARY
end

local function entry_of(job)
  return job.started_at .. '\0' .. job.lane .. '\0' .. kind_of(job) .. '\0' .. job.id
end

local function count_down(key, group)
  if redis.call('HINCRBY', key, group, '-1') <= 0 then redis.call('HDEL', key, group) end
end

function Locks.riders(group)
  return tonumber(redis.call('HGET', K.riders, group or ALL_GROUPS) or 0)
end

function Locks.active_in(group)
  return (redis.call('HGET', K.running, group) or 0) + Locks.riders(group)
end

function Locks.count_riders(group, count)
  redis.call('HINCRBY', K.riders, group, count)
  redis.call('HINCRBY', K.riders, ALL_GROUPS, count)
end

local function free_slot(lane, kind)
  if USES.riders and kind == RIDER then
    count_down(K.riders, string.sub(lane, 2))
    return count_down(K.riders, ALL_GROUPS)
  end
  if #lane == 1 then return end
  local group = string.sub(lane, 2)
  count_down(K.running, group)
  if USES.limits then Parking.slot_freed(group) end
end

-- Starts an attempt of each job. The claim has counted their slots. Returns id, record, id...
function Locks.acquire(jobs, token, lease)
  if not jobs[1] then return {} end
  local locks, ends_at = {}, Util.text(now + lease)
  for i = 1, #jobs do
    local job = jobs[i]
    job.attempts = job.attempts == '0' and '1' or Util.text(job.attempts + 1)
    job.state, job.token, job.pass_over, job.started_at = State.ACTIVE, token, '', NOW
    locks[2 * i - 1], locks[2 * i] = ends_at, entry_of(job)
  end
  if USES.expiry then Expiry.forget(jobs) end
  if USES.keys then Keys.started(jobs) end
  Util.bulk('ZADD', K.active, locks)
  Deadline.lower(now + lease)
  Signals.changed(jobs)
  return Records.save(jobs)
end

function Locks.release(jobs)
  local entries = {}
  for i = 1, #jobs do
    local job = jobs[i]
    entries[i], job.token = entry_of(job), ''
    if job.marks ~= '' or #job.lane > 1 then
      free_slot(job.lane, kind_of(job))
      if USES.riders then Mark.drop(job, Mark.RIDER) end
    end
  end
  Util.bulk('ZREM', K.active, entries)
end

-- Releases locks under their holders, and tells those.
function Locks.revoke(jobs)
  local told = {}
  for _, job in ipairs(jobs) do
    local worker = string.match(job.token, '^[^:]*')
    told[worker] = told[worker] or Signals.publish('added:' .. worker, 'revoked')
    Signals.work_added()
  end
  Locks.release(jobs)
end

-- Extends the locks that are still held, each job's by its own token.
-- Returns id, record, id... for those, and the indexes of the lost ones.
function Locks.renew(ids, tokens, lease)
  local records, ends_at = Records.read(ids), Util.text(now + lease)
  local locks, held, lost = {}, {}, {}
  for i, id in ipairs(ids) do
    local job = Records.parse(id, records[i])
    if job and job.state == State.ACTIVE and job.token == tokens[i] then
      Util.append_pair(locks, ends_at, entry_of(job))
      Util.append_pair(held, id, records[i])
    else
      lost[#lost + 1] = i
    end
  end
  Util.bulk('ZADD', K.active, locks)
  if locks[1] then Deadline.lower(now + lease) end
  return held, lost
end

-- Sends a batch of the jobs whose locks have expired to the front of their lanes.
function Locks.take_over_expired()
  local entries, jobs = Index.due(K.active), {}
  for _, entry in ipairs(entries) do
    local _, lane, kind, id_at = struct.unpack('sss', entry)
    local id = string.sub(entry, id_at)
    free_slot(lane, kind)
    local job = Records.load(id)
    if not job or job.state == State.ACTIVE then
      job = job or Records.placeholder(id, lane)
      job.token, job.ready_at = '', NOW
      Mark.drop(job, Mark.RIDER)
      Errors.add(job, Contract.LOCK_EXPIRED)
      jobs[#jobs + 1] = job
    end
  end
  Util.bulk('ZREM', K.active, entries)
  table.sort(jobs, Requeue.stood_ahead)
  Lanes.push(jobs, true)
end
