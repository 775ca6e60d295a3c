#!lua flags=allow-oom
-- Ends a move across slots, unless someone else has; see lib/moves.lua.
--
-- In:  the move's number, whether the target took it, the ids that it refused with NUL between them

local number, was_received = ARGV[1], ARGV[2] == '1'

local is_taken = {}
for _, id in ipairs(Util.split(ARGV[3])) do is_taken[id] = true end

local ids, moved, request, answers = {}, {}, nil, nil
for _, move in ipairs(Moves.under_way()) do
  local job = move.number == number and Records.load(move.id)
  if job then
    local answer = is_taken[job.id] and Moves.TAKEN or was_received and Moves.MOVED or Moves.CHANGED
    if answer == Moves.MOVED then moved[#moved + 1] = job else Moves.put_back(job, move) end
    request, answers = move.request, answers or Moves.answers(move.request, 0)
    -- A move that is finished long afterwards has no answers to complete.
    if answers[move.index] then answers[move.index] = answer end
    ids[#ids + 1] = job.id
  end
end
Util.bulk('HDEL', K.moves, ids)
Erase.on_request(moved)
Journal.sweep()
if answers and answers[1] then Moves.save_answers(request, answers) end
Notifications.send()
