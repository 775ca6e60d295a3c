-- Locks, and the group slots that they stand for. A slot is taken and freed in the same step as
-- its lock, so a crashed worker's slots return when its locks expire.
--
--   K.active   started_at NUL lane NUL kind NUL id, scored by the lock's expiry
--   K.running  a group -> how many locks its jobs have, batch items aside
--              ITEMS_OF and a group, or ALL_ITEMS -> how many locks batch items have
--
-- An entry says all that freeing its slot takes, in case the job's record is lost. Its kind is
-- padded past 64 bytes, so that Redis keeps the set as a skip list. It would otherwise keep up to
-- 128 entries in a flat one, and searching that is slow.

Locks.ORDINARY = '                                        '
Locks.BATCH_ITEM = 'batch item                              '
Locks.ITEMS_OF = '\0g'
Locks.ALL_ITEMS = '\0*'

local function kind_of(job)
  if USES.batches and job.flags ~= '' and Flag.has(job, Flag.IN_BATCH) then
    return Locks.BATCH_ITEM
  end
  return Locks.ORDINARY
end

function Locks.entry(job)
  return job.started_at .. '\0' .. job.lane .. '\0' .. kind_of(job) .. '\0' .. job.id
end

local function count_down(field)
  if redis.call('HINCRBY', K.running, field, '-1') <= 0 then
    redis.call('HDEL', K.running, field)
  end
end

function Locks.batch_items()
  return tonumber(redis.call('HGET', K.running, Locks.ALL_ITEMS) or 0)
end

-- How many of a group's jobs are active. `revoked` is the table from Revoked.count.
function Locks.active_in(group, revoked)
  local ordinary, items = unpack(redis.call('HMGET', K.running, group, Locks.ITEMS_OF .. group))
  return math.max((ordinary or 0) + (items or 0) - (revoked[group] or 0), 0)
end

function Locks.count_batch_items(group, count)
  redis.call('HINCRBY', K.running, Locks.ITEMS_OF .. group, count)
  redis.call('HINCRBY', K.running, Locks.ALL_ITEMS, count)
end

function Locks.free_slot(lane, kind)
  if USES.batches and kind == Locks.BATCH_ITEM then
    count_down(Locks.ITEMS_OF .. string.sub(lane, 2))
    return count_down(Locks.ALL_ITEMS)
  end
  if #lane == 1 then return end
  local group = string.sub(lane, 2)
  count_down(group)
  if USES.limits then Rotation.slot_freed(group) end
end

-- Starts an attempt of each job. The claim has counted their slots. Returns id, record, id...
function Locks.acquire(jobs, token, lease)
  if not jobs[1] then return {} end
  if USES.keys then Keys.starting(jobs) end
  local locks, ends_at = {}, Util.text(now + lease)
  for i = 1, #jobs do
    local job = jobs[i]
    job.attempts = job.attempts == '0' and '1' or Util.text(job.attempts + 1)
    job.state, job.token, job.pass_over = State.ACTIVE, token, ''
    job.started_at, job.since = NOW, ''
    locks[2 * i - 1], locks[2 * i] = ends_at, Locks.entry(job)
  end
  Util.bulk('ZADD', K.active, locks)
  Deadline.lower(now + lease)
  Notifications.changed(jobs)
  return Records.save(jobs)
end

function Locks.release(jobs)
  local entries = {}
  for i = 1, #jobs do
    local job = jobs[i]
    entries[i], job.token = Locks.entry(job), ''
    if job.flags ~= '' or #job.lane > 1 then
      Locks.free_slot(job.lane, kind_of(job))
      if USES.batches then Flag.drop(job, Flag.IN_BATCH) end
    end
  end
  Util.bulk('ZREM', K.active, entries)
end

-- Revokes the locks of active jobs, and tells their workers.
function Locks.revoke(jobs)
  if jobs[1] then Features.add('lines') end
  local told = {}
  for _, job in ipairs(jobs) do
    local worker = string.match(job.token, '^[^:]*')
    told[worker] = told[worker] or Notifications.publish('added:' .. worker, 'revoked')
    Revoked.add(job)
  end
end

-- Extends the locks that are still held, each job's by its own token.
-- Returns id, record, id... for those, and the indexes of the lost ones.
function Locks.renew(ids, tokens, lease)
  local records, ends_at = Records.read(ids), Util.text(now + lease)
  local locks, held, lost = {}, {}, {}
  for i, id in ipairs(ids) do
    local job = Records.parse(id, records[i])
    if job and job.state == State.ACTIVE and job.token == tokens[i] then
      Util.append_pair(locks, ends_at, Locks.entry(job))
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
-- Returns the ids of the expired locks that are revoked ones, for the caller to finish.
function Locks.take_over_expired()
  local entries, jobs, revoked = Index.due(K.active), {}, {}
  for _, entry in ipairs(entries) do
    local _, lane, kind, id_at = struct.unpack('sss', entry)
    local id, is_revoked = string.sub(entry, id_at), false
    if USES.lines then is_revoked = Revoked.holds(id) end
    if is_revoked then
      revoked[#revoked + 1] = id
    else
      Locks.free_slot(lane, kind)
      local job = Records.load(id)
      if not job or job.state == State.ACTIVE then
        job = job or Records.placeholder(id, lane)
        job.token, job.ready_at = '', NOW
        Flag.drop(job, Flag.IN_BATCH)
        Errors.add(job, Contract.LOCK_EXPIRED)
        jobs[#jobs + 1] = job
      end
    end
  end
  Util.bulk('ZREM', K.active, entries)
  if USES.expiry then Expiry.forget(jobs) end
  table.sort(jobs, Requeue.stood_ahead)
  Lanes.push(jobs, true)
  return revoked
end
