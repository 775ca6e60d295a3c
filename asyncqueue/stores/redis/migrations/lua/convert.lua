#!lua flags=allow-oom
-- Converts a batch of a closed queue's data. Each step empties one key of formats 1 and 2, so the
-- keys that are left say what is still to do. Jobs' records, the backlog, results, schedules and
-- the entries of journals are the same in format 3.
--
-- In:  the cursor that the last call returned, or 0
-- Out: the next cursor, how many items it converted; or nil, if nothing is left

if queue.format ~= CLOSED then return false end

local function copy_to(key, prefix, suffix)
  return function(field, value)
    redis.call('HSET', key, (prefix or '') .. field, value .. (suffix or ''))
  end
end

local function rescore_in(key)
  return function(member, score) redis.call('ZADD', key, score, member) end
end

local function drop() end

-- A key belonged to a task, and now belongs to a task and a group. Gives a job its place, outside
-- the line, and returns the job; nil if it has no key that is still to convert.
local function convert_key(id)
  local stored, job = redis.call('HGET', K.job_keys, id), Records.load(id)
  redis.call('HDEL', K.job_keys, id)
  if not (stored and job) then return nil end
  local task, name, debounce, max_wait, throttle, keep, first_meta =
    struct.unpack('sssssss', stored)
  job.place = Lines.new_place(task, string.sub(job.lane, 2), name, debounce, max_wait, throttle)
  -- Having a journal was what kept a job's retry from being superseded.
  local may_be_superseded = not Flag.has(job, Flag.JOURNAL) and not State.is_final(job.state)
  job.place.keep, job.place.first_meta = may_be_superseded and keep or '', first_meta
  Lines.save_place(job)

  local started = redis.call('HGET', K.memos, Recent.STARTED .. task .. '\0' .. name)
  if started then
    local ends_at, at = string.match(started, '^(%d+)%z(.*)')
    Recent.set(Recent.STARTED .. job.place.line, at, ends_at - now)
  end
  return job
end

local function convert_holders(_, holders)
  local pending_id, running_id = struct.unpack('ss', holders)
  local running, pending = convert_key(running_id), convert_key(pending_id)
  if running and not State.is_final(running.state) then
    Lines.join(running)
    if running.started_at == '' then
      running.started_at = NOW
      Records.save({running})
    end
  end
  if not pending or State.is_final(pending.state) then return end
  Lines.join(pending)
  -- If the running job is in another group, this one needn't wait for it any more.
  if Flag.has(pending, Flag.BEHIND_KEY) then
    Scheduled.remove({pending})
    Lines.hold_back(pending)
    Backlog.add({pending})
  end
end

-- A throttled key whose jobs are all gone has no group to take, and so gets none.
local function convert_recent_fact(name, fact)
  local ends_at, value = string.match(fact, '^(%d+)%z(.*)')
  if string.sub(name, 1, 1) == Recent.STARTED then name = string.gsub(name, '%z', '\0\0', 1) end
  if tonumber(ends_at or 0) > now then Recent.set(name, value, ends_at - now) end
end

-- There are only as many locks as the workers had slots.
local function convert_batch_items(group, count)
  if group ~= '\0' then return redis.call('HSET', K.running, Locks.ITEMS_OF .. group, count) end
  redis.call('HSET', K.running, Locks.ALL_ITEMS, count)
  local locks = redis.call('ZRANGE', K.active, '0', '-1', 'WITHSCORES')
  for at = 1, #locks, 2 do
    local entry, found = string.gsub(locks[at], '%zrider +%z', '\0' .. Locks.BATCH_ITEM .. '\0', 1)
    if found > 0 and #entry == #locks[at] then
      redis.call('ZREM', K.active, locks[at])
      redis.call('ZADD', K.active, locks[at + 1], entry)
    end
  end
end

local HASH, SORTED_SET = 'hash', 'sorted set'
local STEPS = {
  {K.journals, HASH, copy_to(K.details, Flag.JOURNAL, ' 0')},
  {K.followers, HASH, copy_to(K.details, Flag.CALLBACKS)},
  {K.suspensions, HASH, copy_to(K.details, Flag.SUSPENDED)},
  {K.parked, HASH, copy_to(K.limited)},
  {K.keys, HASH, convert_holders},
  {K.job_keys, HASH, convert_key},
  {K.behind_key, SORTED_SET, drop},
  {K.memos, HASH, convert_recent_fact},
  {K.memo_ends, SORTED_SET, drop},
  {K.riders, HASH, convert_batch_items},
  {K.history, HASH, copy_to(K.queue_stats)},
  {K.tallies, HASH, copy_to(K.task_stats)},
  {K.tally_minutes, SORTED_SET, rescore_in(K.task_minutes)},
  {K.tallied_tasks, SORTED_SET, rescore_in(K.task_names)},
  -- The older workers have been stopped.
  {K.badges, HASH, drop},
  {K.receipts, HASH, drop},
  {K.workers, SORTED_SET, drop},
  {K.idle, SORTED_SET, drop},
}

for _, step in ipairs(STEPS) do
  local key, kind, convert = unpack(step)
  if redis.call('EXISTS', key) == 1 then
    local cursor, page, names = '0', nil, {}
    if kind == HASH then
      cursor, page = unpack(redis.call('HSCAN', key, ARGV[1], 'COUNT', Contract.BATCH))
    else
      page = redis.call('ZRANGE', key, 0, Contract.BATCH - 1, 'WITHSCORES')
    end
    for at = 1, #page, 2 do
      convert(page[at], page[at + 1])
      names[#names + 1] = page[at]
    end
    Util.bulk(kind == HASH and 'HDEL' or 'ZREM', key, names)
    return {cursor, #names}
  end
end
return false
