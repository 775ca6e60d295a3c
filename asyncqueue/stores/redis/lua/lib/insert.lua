-- Adding jobs. Each comes as two strings: a header, and its payload if that is too large for the
-- record. See encoding.py for the header.

local function read_options(job, options)
  local delay, due, expires_in, expires_at, callback, owner, place_at =
    struct.unpack('ssssss', options)
  due = due == '' and now + delay or tonumber(due)
  if due > now then job.ready_at = Util.text(due) end
  if expires_at ~= '' then job.expires_at = tonumber(expires_at) end
  if expires_in ~= '' then job.expires_at = now + expires_in end
  if callback ~= '' then job.callback = callback end
  if owner ~= '' then job.owner = owner end
  if USES.lines and place_at <= #options then
    job.place = Lines.unpack(string.sub(options, place_at))
  end
end

local function read_job(header, payload)
  local id, lane, options, body_at = struct.unpack('>ssI4c0', header)
  local job = Records.new(id, lane, NOW .. '\0' .. string.sub(header, body_at))
  job.is_new, job.payload = true, payload
  if WITH.options and options ~= '' then read_options(job, options) end
  return job
end

local function store_options(jobs)
  local payloads, details = {}, {}
  for _, job in ipairs(jobs) do
    if job.payload ~= '' then Util.append_pair(payloads, job.id, job.payload) end
    if USES.expiry and job.expires_at then Expiry.add(job, job.expires_at) end
    if job.callback then
      job.flags = job.flags .. Flag.CALLBACKS
      Util.append_pair(details, Flag.CALLBACKS .. job.id, job.callback)
    end
    if job.owner then
      job.flags = job.flags .. Flag.OWNER
      Util.append_pair(details, Flag.OWNER .. job.id, job.owner)
    end
    if USES.keys and job.place then
      local due = Merge.due_time(job.place, Records.ready_at(job), now)
      if due > now then job.ready_at = Util.text(due) end
    end
    if USES.lines then
      if job.place then Lines.join(job) end
      Lines.hold_back(job)
    end
  end
  Util.bulk('HSET', K.payloads, payloads)
  Util.bulk('HSET', K.details, details)
end

-- Stores a batch of new jobs, and empties it.
local function flush(batch)
  if not batch[1] then return end
  if WITH.options then
    store_options(batch)
    Backlog.add(batch)
  end
  if not WITH.options then Lanes.push(batch) end
  for i = #batch, 1, -1 do batch[i] = nil end
end

local function has_outlived_retention(id)
  return (tonumber(redis.call('ZSCORE', K.expiry, id)) or math.huge) <= now
end

-- The enqueue of `job` is served by the job with this id, which was there already.
local function share(id, job)
  local existing = Records.load(id)
  if existing and Details.share(existing, job.owner) then Records.save({existing}) end
  if USES.callbacks and job.callback then Callbacks.add(id, job.callback) end
end

-- Answers for a job whose id is in use, as Insert.jobs does. Returns nil if it has freed the id.
local function answer_for_used_id(job)
  local existing = Records.load(job.id)
  if not existing then return 0 end
  local _, task, meta = Records.describe(job)
  local _, its_task, its_meta = Records.describe(existing)
  local is_replay = task == its_task and meta == its_meta
  if USES.keys and not is_replay and task == its_task then
    local place = Lines.place_of(existing)
    is_replay = place and place.first_meta == '=' .. meta
  end
  if not is_replay and State.is_final(existing.state) and has_outlived_retention(job.id) then
    Erase.jobs({existing})
    return nil
  end
  if its_task and its_task ~= '' and its_task ~= task then return {its_task} end
  share(job.id, job)
  return is_replay and 1 or 0
end

-- Merges a keyed job if it can, and returns the id of the job that it joined. Otherwise it puts the
-- job in the batch. `met` is the set of the lines that have a job there.
local function add_keyed(job, batch, met)
  local line, retrying = job.place.line, nil
  local merged_into = Recent.get(Recent.MERGED .. job.id)
  if merged_into or met[line] or Index.under(K.lines, line, '1')[1] then
    flush(batch)
    if not merged_into then merged_into, retrying = Merge.into_pending(job) end
  end
  if merged_into then
    share(merged_into, job)
    return merged_into
  end
  batch[#batch + 1], met[line] = job, true
  if retrying then
    flush(batch)
    Backlog.remove({retrying})
    Keys.supersede(retrying, job.id, retrying.place.keep)
  end
end

-- Whether any of the ids comes twice, is in use, or is held by a revoked lock.
local function meets_other_jobs(ids, records)
  local met = {}
  for i = 1, #ids do
    if records[i] or met[ids[i]] then return true end
    met[ids[i]] = true
  end
  if USES.lines and ids[1] then
    for _, lock in ipairs(redis.call('HMGET', K.revoked, unpack(ids))) do
      if lock then return true end
    end
  end
  return false
end

-- Adds the jobs in a list of headers and payloads. Returns for each: 1 if it is the caller's, 0 if
-- an earlier enqueue has its id, {task} if a job of that other task has, or the id of the job that
-- it was merged into. A build without `options` returns false, having changed nothing, if an id may
-- be in use.
function Insert.jobs(list)
  local jobs, ids = {}, {}
  for i = 1, #list / 2 do
    jobs[i] = read_job(list[2 * i - 1], list[2 * i])
    ids[i] = jobs[i].id
  end
  local records = Records.read(ids)
  if not WITH.options and meets_other_jobs(ids, records) then return false end

  -- New jobs are stored together. One that may meet another job first has those stored.
  local answers, batch, added, met = {}, {}, {}, {}
  for i = 1, #jobs do
    local job, answer, is_placed = jobs[i], nil, false
    if WITH.options and (records[i] or added[job.id]) then
      flush(batch)
      answer = answer_for_used_id(job)
    end
    if USES.keys and not answer and job.place and job.place.is_key then
      answer, is_placed = add_keyed(job, batch, met), true
    end
    if not answer then
      if WITH.options then added[job.id] = true end
      if not is_placed then batch[#batch + 1] = job end
    end
    answers[i] = answer or 1
  end
  flush(batch)
  return answers
end
