#!lua
-- Adds jobs as they were elsewhere.
--
-- In:  for each: record, payload (if it is kept apart), result, errors, progress, and the rest as
--      JSON; see encoding.py
-- Out: for each, whether it is here now

local function is_same(job, other)
  local enqueued_at, task, meta = Records.describe(job)
  local other_enqueued_at, other_task, other_meta = Records.describe(other)
  return enqueued_at == other_enqueued_at and task == other_task and meta == other_meta
end

-- Gives a job its place in its key, unless another job has that place, and says whether.
local function join_key(job, key, is_running)
  if not State.is_final(job.state) then
    if not is_running then return Keys.make_pending(job, key) end
    local pending_id, running_id = Keys.holders(key)
    if Keys.load_holder(running_id) then return false end
    local pending = Keys.load_holder(pending_id)
    Keys.set_holders(key, pending and pending_id or '', job.id)
    if pending then
      Backlog.remove({pending})
      Mark.add(pending, Mark.BEHIND)
      Scheduled.add({pending})
    end
  end
  Keys.save(job, key)
  return true
end

local function put_in_index(job, rest)
  if State.is_final(job.state) then
    Records.save({job})
    redis.call('ZADD', Finished.index(job.state), job.finished_at, job.id)
    if rest.keep_until then redis.call('ZADD', K.expiry, Util.text(rest.keep_until), job.id) end
    return
  end
  if rest.expires_at then Expiry.add(job, rest.expires_at) end
  if rest.suspension then Suspension.begin(job, rest.suspension, Records.ready_at(job)) end
  if Mark.has(job, Mark.BEHIND) or (job.state == State.SCHEDULED and not rest.was_behind) then
    Scheduled.add({job})
  elseif rest.was_behind then
    Backlog.add({job})
  else
    Lanes.push({job})
  end
end

local function restore(record, payload, result, errors, progress, rest)
  local job = Records.parse(rest.id, record)
  local existing = redis.call('HGET', K.jobs, job.id)
  if existing then
    existing = Records.parse(job.id, existing)
    return existing ~= nil and is_same(job, existing)
  end

  job.is_new = true
  if rest.key then
    Mark.add(job, Mark.KEYED)
    if not join_key(job, Keys.new(unpack(rest.key)), rest.owns_key) then return false end
  end
  if rest.followers ~= '' then Mark.add(job, Mark.FOLLOWED) end
  for key, value in pairs({
    [K.payloads] = payload, [K.results] = result, [K.errors] = errors, [K.progress] = progress,
    [K.followers] = rest.followers,
  }) do
    if value ~= '' then redis.call('HSET', key, job.id, value) end
  end
  put_in_index(job, rest)
  return true
end

local answers = {}
for at = 1, #ARGV, 6 do
  local record, payload, result, errors, progress, rest = unpack(ARGV, at, at + 5)
  answers[#answers + 1] = restore(record, payload, result, errors, progress, cjson.decode(rest))
end
Signals.send()
return answers
