-- Adding jobs. Each comes as two strings: a header, and its payload if that is too large to ride in
-- the record. See encoding.py for the header.

local function read_options(job, options)
  local delay, due, expires_in, expires_at, follower, key, debounce, max_wait, throttle =
    struct.unpack('sssssssss', options)
  due = due == '' and now + delay or tonumber(due)
  if due > now then job.ready_at = Util.text(due) end
  if expires_at ~= '' then job.expires_at = tonumber(expires_at) end
  if expires_in ~= '' then job.expires_at = now + expires_in end
  if follower ~= '' then job.follower = follower end
  if USES.keys and key ~= '' then
    local _, task = struct.unpack('ss', job.body)
    job.key = Keys.new(task, key, debounce, max_wait, throttle)
  end
end

local function read_job(header, payload)
  local id, lane, options, body_at = struct.unpack('>ssI4c0', header)
  local job = Records.new(id, lane, NOW .. '\0' .. string.sub(header, body_at))
  job.is_new, job.payload = true, payload
  if USES.options and options ~= '' then read_options(job, options) end
  return job
end

local function store_options(jobs)
  local payloads, followers = {}, {}
  for _, job in ipairs(jobs) do
    if job.payload ~= '' then Util.append_pair(payloads, job.id, job.payload) end
    if USES.expiry and job.expires_at then Expiry.add(job, job.expires_at) end
    if USES.followers and job.follower then
      Mark.add(job, Mark.FOLLOWED)
      Util.append_pair(followers, job.id, job.follower)
    end
  end
  Util.bulk('HSET', K.payloads, payloads)
  if USES.followers then Util.bulk('HSET', K.followers, followers) end
  if USES.keys then Triggers.admit(jobs) end
end

-- Stores a batch of new jobs, and empties it.
local function flush(batch)
  if not batch[1] then return end
  if USES.options then
    store_options(batch)
    Backlog.add(batch)
  end
  if not USES.options then Lanes.push(batch) end
  for i = #batch, 1, -1 do batch[i] = nil end
end

local function has_outlived_retention(id)
  return (tonumber(redis.call('ZSCORE', K.expiry, id)) or math.huge) <= now
end

-- Answers for a job whose id is in use: 1 if by an earlier try of the same enqueue, and otherwise
-- 0. Returns nil if the id turns out to be free.
local function meet_namesake(job)
  local existing = Records.load(job.id)
  if not existing then return 0 end
  local _, _, meta = Records.describe(job)
  local _, _, existing_meta = Records.describe(existing)
  local answer = meta == existing_meta and 1 or 0
  if USES.keys and answer == 0 then
    local key = Keys.of(existing)
    if key and key.first_meta == '=' .. meta then answer = 1 end
  end
  if USES.reuse and answer == 0 then
    if State.is_final(existing.state) and has_outlived_retention(job.id) then
      Erase.jobs({existing})
      return nil
    end
  end
  if USES.followers and job.follower then Followers.add(job.id, job.follower) end
  return answer
end

-- Adds the jobs in a list of headers and payloads. Returns for each 1 if it is the caller's, 0 if
-- its id is taken, or the id of the job that absorbed it. A build without `reuse` returns false,
-- having changed nothing, if one of the ids belongs to a job that has outlived its retention.
function Insert.jobs(list)
  local jobs, ids = {}, {}
  for i = 1, #list / 2 do
    jobs[i] = read_job(list[2 * i - 1], list[2 * i])
    ids[i] = jobs[i].id
  end
  local records = Records.read(ids)
  if not USES.reuse then
    for i = 1, #ids do
      if records[i] and has_outlived_retention(ids[i]) then return false end
    end
  end
  local unopposed
  if USES.keys then unopposed = Triggers.unopposed(jobs) end

  -- New jobs are stored together. One that may meet another job first has those stored.
  local answers, batch, added = {}, {}, {}
  for i = 1, #jobs do
    local job, answer = jobs[i], nil
    if records[i] or added[job.id] then
      flush(batch)
      answer = meet_namesake(job)
    end
    if USES.keys and not answer and job.key and not unopposed[job] then
      flush(batch)
      answer = Triggers.absorb(job)
      if USES.followers and answer and job.follower then Followers.add(answer, job.follower) end
    end
    if not answer then batch[#batch + 1], added[job.id] = job, true end
    answers[i] = answer or 1
  end
  flush(batch)
  return answers
end
