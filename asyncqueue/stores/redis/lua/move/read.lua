#!lua flags=no-writes
-- Copies the jobs of the move that is under way to one target; see lib/moves.lua.
--
-- In:  target
-- Out: the move's number and its copies, in MessagePack; or nil if there is none

local number, copies = nil, {}
for _, move in ipairs(Moves.under_way()) do
  local job = move.target == ARGV[1] and Records.load(move.id)
  if job and (number or move.number) == move.number then
    number, copies[#copies + 1] = move.number, Moves.copy(job, move.keep_until, move.expires_at)
  end
end
return number and {number, cmsgpack.pack(copies)} or false
