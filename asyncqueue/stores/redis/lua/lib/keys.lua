-- A key has at most one pending job and one running. See `Store.add` for the rules.
--
--   K.keys      task NUL name -> the pending job's id NUL the running job's id NUL
--   K.job_keys  a job's id -> its key, of fields that each end in NUL:
--
--     task name debounce max_wait throttle   as enqueued, with empty for none
--     retry_keep   while the job waits out a retry that a newer job may supersede: how long to
--                  keep it then, or FOR_EVER
--     first_meta   once another job's meta has replaced its own: '=' and its own
--
-- Between the steps of a script, a caller may hold jobs that it has not saved yet. So these
-- functions load any other job afresh, and are called only once the caller's are saved.

local FOR_EVER = '-'

function Keys.new(task, name, debounce, max_wait, throttle)
  return {
    name = task .. '\0' .. name, debounce = debounce, max_wait = max_wait, throttle = throttle,
    retry_keep = '', first_meta = '',
  }
end

function Keys.of(job)
  local stored = job.marks ~= '' and Mark.has(job, Mark.KEYED)
    and redis.call('HGET', K.job_keys, job.id)
  if not stored then return nil end
  local task, name, debounce, max_wait, throttle, retry_keep, first_meta =
    struct.unpack('sssssss', stored)
  local key = Keys.new(task, name, debounce, max_wait, throttle)
  key.retry_keep, key.first_meta = retry_keep, first_meta
  return key
end

function Keys.pack(key)
  return key.name .. '\0' .. key.debounce .. '\0' .. key.max_wait .. '\0' .. key.throttle .. '\0'
    .. key.retry_keep .. '\0' .. key.first_meta .. '\0'
end

function Keys.save(job, key)
  redis.call('HSET', K.job_keys, job.id, Keys.pack(key))
end

-- Returns the ids of the key's pending and running jobs, with empty for none.
function Keys.holders(key)
  local pending, running = struct.unpack('ss', redis.call('HGET', K.keys, key.name) or '\0\0')
  return pending, running
end

function Keys.set_holders(key, pending, running)
  if pending == '' and running == '' then
    redis.call('HDEL', K.keys, key.name)
  else
    redis.call('HSET', K.keys, key.name, pending .. '\0' .. running .. '\0')
  end
end

-- A holder's job; nil if there is none, or if its record is lost.
function Keys.load_holder(id)
  local job = id ~= '' and Records.load(id)
  return job and not State.is_final(job.state) and Mark.has(job, Mark.KEYED) and job or nil
end

function Keys.started(jobs)
  for _, job in ipairs(jobs) do
    local key = Keys.of(job)
    if key and key.retry_keep ~= '' then
      key.retry_keep = ''
      Keys.save(job, key)
    elseif key and Keys.holders(key) == job.id then
      Keys.set_holders(key, '', job.id)
      if key.throttle ~= '' then Memos.set(Memos.STARTED .. key.name, NOW, key.throttle) end
    end
  end
end

local function release_successor(id)
  local job = Keys.load_holder(id)
  if not job or not Mark.has(job, Mark.BEHIND) then return end
  Scheduled.remove({job})
  if Records.ready_at(job) < now then job.ready_at = NOW end
  Backlog.add({job})
end

-- The jobs have finished or gone.
function Keys.ended(jobs)
  for _, job in ipairs(jobs) do
    local key = Keys.of(job)
    if key then
      local pending, running = Keys.holders(key)
      if pending == job.id then
        Keys.set_holders(key, '', running)
      elseif running == job.id then
        Keys.set_holders(key, pending, '')
        release_successor(pending)
      end
    end
  end
end

-- A running job is about to wait out a retry. Returns whether a pending job supersedes it.
function Keys.supersedes_retry(job, keep)
  local key = Keys.of(job)
  if not key or Mark.has(job, Mark.JOURNAL) then return false end
  if Keys.load_holder((Keys.holders(key))) then return true end
  key.retry_keep = keep == '' and FOR_EVER or keep
  Keys.save(job, key)
  return false
end

-- Cancels a running job if it is waiting out a retry, and says whether it did.
function Keys.supersede(job)
  local key = job.state ~= State.ACTIVE and not Mark.has(job, Mark.JOURNAL) and Keys.of(job)
  if not key or key.retry_keep == '' then return false end
  Backlog.remove({job})
  Finished.cancel({job}, Contract.SUPERSEDED, key.retry_keep == FOR_EVER and '' or key.retry_keep)
  return true
end

-- Makes a job that is in no index its key's pending one, unless there is one, and says whether.
function Keys.make_pending(job, key)
  local pending, running = Keys.holders(key)
  if Keys.load_holder(pending) then return false end
  if Keys.load_holder(running) then Mark.add(job, Mark.BEHIND) else running = '' end
  key.retry_keep = ''
  Keys.save(job, key)
  Keys.set_holders(key, job.id, running)
  return true
end
