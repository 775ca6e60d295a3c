-- Revoked locks: the job has been cancelled, deleted or failed, but its handler may still run.
--
-- The lock's entry stays in K.active, so it expires and counts against limits like any other.
-- K.revoked has two kinds of field, and no job with that id or in that line starts meanwhile:
--
--   a job's id  -> token NUL the framed entry in K.active, and the job's line if it has one
--   that line   -> empty

local LOCK = '>sI4c0'

local function parse(lock)
  local token, entry, line_at = struct.unpack(LOCK, lock)
  return {token = token, entry = entry, line = string.sub(lock, line_at)}
end

-- Revokes an active job's lock. The caller gives the job another state.
function Revoked.add(job)
  local entry, place = Locks.entry(job), Lines.place_of(job)
  local lock = struct.pack(LOCK, job.token, #entry, entry) .. (place and place.line or '')
  redis.call('HSET', K.revoked, job.id, lock)
  if place then redis.call('HSET', K.revoked, place.line, '') end
  job.token = ''
  Flag.drop(job, Flag.IN_BATCH)
end

-- Returns nil if the id has no revoked lock, or none with this token where one is given.
function Revoked.find(id, token)
  local stored = redis.call('HGET', K.revoked, id)
  local lock = stored and parse(stored)
  return lock and (not token or token == lock.token) and lock or nil
end

-- Whether a revoked lock holds this id, or this line if one is given.
function Revoked.holds(id, line)
  local by_id, by_line = unpack(redis.call('HMGET', K.revoked, id, line or id))
  return by_id or by_line
end

-- The handler has ended or the lock has expired, and the jobs that waited for that go on.
function Revoked.finish(id, lock)
  redis.call('HDEL', K.revoked, id, lock.line)
  redis.call('ZREM', K.active, lock.entry)
  Locks.free_slot(select(2, struct.unpack('sss', lock.entry)))
  Lines.release(Records.load(id))
  if lock.line ~= '' then Lines.release(Lines.front(lock.line, '1')[1]) end
end

-- Returns how many there are, and a table of how many each group has. There are never more than
-- the workers have slots.
function Revoked.count()
  local total, by_group = 0, {}
  for _, lock in ipairs(redis.call('HVALS', K.revoked)) do
    if lock ~= '' then
      local group = string.sub(select(2, struct.unpack('ss', parse(lock).entry)), 2)
      total, by_group[group] = total + 1, (by_group[group] or 0) + 1
    end
  end
  return total, by_group
end
